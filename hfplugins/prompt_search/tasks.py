"""A user's rows, checked and in one form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..core.errors import UsageError
from .config import StablePromptConfig
from .metrics import normalise

_MOST_GUESSED_CLASSES, _ROWS_PER_GUESSED_CLASS = 10, 4
_LEAST_HELD_OUT = 2


@dataclass(frozen=True)
class Row:
    input: str
    answers: tuple[str, ...]  # all that are accepted. The first is shown in demonstrations.
    options: tuple[str, ...] = ()  # none, if the answer is free text

    @property
    def label(self) -> int:
        return self.options.index(self.answers[0])


class Task:
    """What kind of task this is, and its classes, follow from the training rows alone."""

    def __init__(self, config: StablePromptConfig, train_dataset: Any) -> None:
        self._config = config
        self._words = {str(label): word for label, word in (config.verbalizers or {}).items()}
        rows = self._raw("train_dataset", train_dataset)
        least = 1 if config.per_input else config.num_demonstrations + 1
        if len(rows) < least:
            raise UsageError(
                f"There are {len(rows)} training rows. The agent is shown {config.num_demonstrations}, and its "
                "prompts are scored on others. Add rows, or lower `num_demonstrations`."
            )
        outputs = sorted({row.answers[0] for row in rows})
        self.kind = self._guess(rows, outputs) if config.task == "auto" else config.task
        if self._words and self.kind != "classification":
            raise UsageError(f"`verbalizers` are for classification, and the task is {self.kind}.")
        self.classes: tuple[str, ...] = ()
        if self.kind == "classification":
            self.classes = tuple(self._words.values()) or rows[0].options or tuple(outputs)
            _check_options(self.classes, "The classes")
        self.train = self._finished("train_dataset", rows)

    def held_out(self, name: str, dataset: Any) -> list[Row]:
        if len(rows := self._raw(name, dataset)) < _LEAST_HELD_OUT:
            raise UsageError(f"`{name}` has {len(rows)} rows, which are too few to compare prompts on.")
        return self._finished(name, rows)

    def _guess(self, rows: list[Row], outputs: list[str]) -> str:
        if self._words:
            return "classification"
        if any(row.options for row in rows):
            return "classification" if len({frozenset(row.options) for row in rows}) == 1 else "multiple_choice"
        few = len(outputs) <= min(_MOST_GUESSED_CLASSES, len(rows) / _ROWS_PER_GUESSED_CLASS)
        return "classification" if few and self._config.metric == "exact_match" else "generation"

    def _raw(self, name: str, dataset: Any) -> list[Row]:
        if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__"):
            raise UsageError(f"`{name}` must be a `Dataset` or a list of rows; got {type(dataset).__name__}.")
        rows = []
        for index, given in enumerate(dataset):
            try:
                rows.append(self._row(given))
            except UsageError as error:
                raise UsageError(f"Row {index} of `{name}`: {error}") from None
        return rows

    def _row(self, given: Any) -> Row:
        if not isinstance(given, Mapping):
            raise UsageError(f"it must be a mapping; got {type(given).__name__}.")
        texts = []
        for setting in ("input_column", "output_column"):
            if (column := getattr(self._config, setting)) not in given:
                raise UsageError(f"it has no `{column}`, but {', '.join(map(str, given))}. Set `{setting}`.")
            texts.append(_text(column, given[column]))
        others, options = (_texts(column, given.get(column)) for column in ("answers", "options"))
        return Row(texts[0], tuple(dict.fromkeys([texts[1], *others])), options)

    def _finished(self, name: str, rows: list[Row]) -> list[Row]:
        if self.kind == "generation":
            return [replace(row, options=()) for row in rows]
        finished = []
        for index, row in enumerate(rows):
            where, answer = f"Row {index} of `{name}`", self._words.get(row.answers[0], row.answers[0])
            if self.kind == "multiple_choice":
                _check_options(row.options, f"{where}: its `options`")
                row = replace(row, input=f"{row.input}\nOptions : {' | '.join(row.options)}")
            if answer not in (options := self.classes or row.options):
                way_out = ' List all classes in `verbalizers`, or set `task="generation"`.' * bool(self.classes)
                raise UsageError(f"{where}: the output {answer!r} is none of {list(options)}.{way_out}")
            finished.append(Row(row.input, (answer,), options))
        return finished


def _text(column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        raise UsageError(f"`{column}` is empty.")
    if not isinstance(value, str | int | float):
        raise UsageError(f"`{column}` must be text or a number; got {type(value).__name__}.")
    return str(value).strip()


def _texts(column: str, values: Any) -> tuple[str, ...]:
    """A list, or in a CSV file its entries with `|` between them."""
    if values is None or values == "":
        return ()
    entries = values if isinstance(values, list | tuple) else str(values).split("|")
    return tuple(_text(column, entry) for entry in entries)


def _check_options(options: tuple[str, ...], what: str) -> None:
    if len(options) < 2 or not all(isinstance(option, str) and option.strip() for option in options):
        raise UsageError(f"{what} must be two or more texts; got {list(options)}.")
    seen: dict[str, str] = {}
    for option in options:
        if (plain := normalise(option)) in seen:
            raise UsageError(
                f"{what} {seen[plain]!r} and {option!r} clash: an answer could not tell them apart. Make them one, "
                "or give each a word of its own."
            )
        seen[plain] = option
