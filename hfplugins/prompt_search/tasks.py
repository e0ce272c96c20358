"""A user's rows, checked and in one form."""

from dataclasses import dataclass, replace
from typing import Any

from ..data.fields import entries_of, read_each, text_of, value_of
from ..distributed import ranks
from ..errors import UsageError
from .config import StablePromptConfig
from .metrics import BUILT_IN, check_distinct, normalise

_MOST_GUESSED_CLASSES, _ROWS_PER_GUESSED_CLASS = 10, 4
_LEAST_HELD_OUT = 2


@dataclass(frozen=True)
class Row:
    input: str
    answers: tuple[str, ...]  # all that are accepted. The first is shown in demonstrations.
    options: tuple[str, ...] = ()  # none, if the answer is free text

    @property
    def label(self) -> int | None:
        """None for a test row of a class that no other row has."""
        return self.options.index(self.answers[0]) if self.answers[0] in self.options else None


def read_rows(config: StablePromptConfig, name: str, dataset: Any) -> list[Row]:
    return read_each(name, dataset, lambda given: _row(config, given), may_be_empty=True)


def _row(config: StablePromptConfig, given: Any) -> Row:
    columns = {setting: getattr(config, setting) for setting in ("input_column", "output_column")}
    texts = [text_of(column, value_of(given, column, setting)) for setting, column in columns.items()]
    others, options = (
        () if column in (None, config.input_column, config.output_column) else entries_of(column, given.get(column))
        for column in (config.answers_column, config.options_column)
    )
    return Row(texts[0], tuple(dict.fromkeys([texts[1], *others])), options)


class Task:
    """What kind of task this is, and its classes, follow from the training and validation rows alone."""

    def __init__(self, config: StablePromptConfig, train_dataset: Any, eval_dataset: Any) -> None:
        self._config = config
        self._words = {str(label): word for label, word in (config.verbalizers or {}).items()}
        train, validation = read_rows(config, "train_dataset", train_dataset), self._read("eval_dataset", eval_dataset)
        if len(train) < (1 if config.per_input else config.num_demonstrations + 1):
            raise UsageError(
                f"There are {len(train)} training rows. The agent is shown {config.num_demonstrations}, and its "
                "prompts are scored on others. Add rows, or lower `num_demonstrations`."
            )
        outputs = sorted({row.answers[0] for row in train + validation})
        self.kind = self._guess(train + validation, outputs) if config.task == "auto" else config.task
        if self._words and self.kind != "classification":
            raise UsageError(f"`verbalizers` are for classification, and the task is {self.kind}.")
        if config.metric != "exact_match" and self.kind != "generation":
            raise UsageError(f'`metric` is for `task="generation"`. The task is {self.kind}, whose score is accuracy.')
        self.classes: tuple[str, ...] = ()
        if self.kind == "classification":
            self.classes = tuple(self._words.values()) or train[0].options or tuple(outputs)
            _check_options(self.classes, "The classes")
            check_distinct(self.classes, "The classes")
        self._guessed_classes = bool(self.classes) and not (self._words or train[0].options)
        self.train = self._finished("train_dataset", train)
        self.validation = self._finished("eval_dataset", validation)

    def held_out(self, name: str, dataset: Any) -> list[Row]:
        rows = self._finished(name, self._read(name, dataset))
        if unknown := [row.answers[0] for row in rows if self.classes and row.label is None]:
            problem = f"{len(unknown)} rows of `{name}` have an output outside {list(self.classes)}: {unknown[0]!r}."
            if 2 * len(unknown) > len(rows):
                raise UsageError(problem)
            ranks.report(f"{problem} They count as wrong. `verbalizers` can list all classes.")
        return rows

    def _read(self, name: str, dataset: Any) -> list[Row]:
        if len(rows := read_rows(self._config, name, dataset)) < _LEAST_HELD_OUT:
            raise UsageError(f"`{name}` has {len(rows)} rows, which are too few to compare prompts on.")
        return rows

    def _guess(self, rows: list[Row], outputs: list[str]) -> str:
        if self._words:
            return "classification"
        if any(row.options for row in rows):
            return "classification" if len({frozenset(row.options) for row in rows}) == 1 else "multiple_choice"
        # A class that is once spelt another way is then reported as a clash, and does not change the kind.
        few = len(set(map(normalise, outputs))) <= min(_MOST_GUESSED_CLASSES, len(rows) / _ROWS_PER_GUESSED_CLASS)
        return "classification" if few and self._config.metric == "exact_match" else "generation"

    def _finished(self, name: str, rows: list[Row]) -> list[Row]:
        return [self._finish(row, f"Row {index} of `{name}`") for index, row in enumerate(rows)]

    def _finish(self, row: Row, where: str) -> Row:
        if self.kind == "generation":
            if (metric := self._config.metric) in list(BUILT_IN) and any("\n" in each for each in row.answers):
                raise UsageError(
                    f"{where}: its output has several lines, and `{metric}` would compare only the first. Pass a "
                    "function or a metric of `evaluate` as `metric`."
                )
            return replace(row, options=())
        if self.kind == "multiple_choice":
            _check_options(row.options, f"{where}: its `options`")
            row = replace(row, input=f"{row.input}\nOptions : {' | '.join(row.options)}")
        answer, options = self._words.get(row.answers[0], row.answers[0]), self.classes or row.options
        if answer not in options and not self._guessed_classes:
            way_out = f" `verbalizers` has words for {list(self._words)}." * bool(self._words)
            raise UsageError(f"{where}: the output {answer!r} is none of {list(options)}.{way_out}")
        return Row(row.input, (answer,), options)


def _check_options(options: tuple[str, ...], what: str) -> None:
    if len(options) < 2:
        raise UsageError(f"{what} must be two or more texts; got {list(options)}.")
    if len(set(options)) < len(options):
        raise UsageError(f"{what} clash, as {list(options)} holds one text twice.")
