"""A search's task: its kind, its classes and its examples."""

import math
import random
from dataclasses import dataclass
from typing import Any

from ..data.fields import read_each
from ..data.task_rows import Row, are_classes, read_list, read_rows, shared_options
from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed
from .config import StablePromptConfig
from .metrics import BUILT_IN, check_distinct, normalise

_MOST_SCORED = 2 / 3  # of the training rows, so that the demonstrations vary


@dataclass(frozen=True)
class Example:
    """A row as the target is scored on it: classes are verbalized, and a question lists its options."""

    input: str
    answers: tuple[str, ...]  # all that are accepted. The first is shown in demonstrations.
    options: tuple[str, ...] = ()  # none, if the answer is free text

    @property
    def label(self) -> int | None:
        """The index of the right option. None for a test row of a class that no other row has."""
        return self.options.index(self.answers[0]) if self.answers[0] in self.options else None


class Task:
    """The checked `train`, `validation` and `test` examples. The test rows decide neither `kind` nor `classes`."""

    def __init__(
        self, config: StablePromptConfig, train_dataset: Any, eval_dataset: Any, test_dataset: Any = None
    ) -> None:
        self.config = config
        self._verbalizers = {str(label): word for label, word in (config.verbalizers or {}).items()}
        train = read_rows("train_dataset", train_dataset, config, check_options=False)
        rows = train + self._read_held_out("eval_dataset", eval_dataset)
        if not config.per_input and len(train) <= config.num_demonstrations:
            raise UsageError(
                f"There are {len(train)} training rows. The agent is shown {config.num_demonstrations}, and its "
                "prompts are scored on others. Add rows, or lower `num_demonstrations`."
            )
        outputs = sorted({str(row.output) for row in rows})
        self.kind = self._guess_kind(rows) if config.task == "auto" else config.task
        if self._verbalizers and self.kind != "classification":
            raise UsageError(f"`verbalizers` are for classification, and the task is {self.kind}.")
        if config.metric != "exact_match" and self.kind != "generation":
            raise UsageError(f'`metric` is for `task="generation"`. The task is {self.kind}, whose score is accuracy.')
        self.classes: tuple[str, ...] = ()
        if self.kind == "classification":
            self.classes = tuple(self._verbalizers.values()) or train[0].options or tuple(outputs)
            _check_options(self.classes, "The classes")
            check_distinct(self.classes, "The classes")
        self._classes_are_guessed = bool(self.classes) and not (self._verbalizers or train[0].options)
        self.train = self._examples("train_dataset", train_dataset, train)
        self.validation = self._examples("eval_dataset", eval_dataset, rows[len(train) :])
        self.test = [] if test_dataset is None else self.held_out("test_dataset", test_dataset)
        # A prompt that quotes its demonstrations must gain nothing by it, so it is scored on other rows.
        order = random.Random(derive_seed(config.seed, "rows")).sample(self.train, count := len(self.train))
        scored = min(config.rows_per_step, count - config.num_demonstrations, math.ceil(count * _MOST_SCORED))
        self.scored, self.demonstrations = order[:scored], order[scored:]

    @property
    def splits(self) -> dict[str, list[Example]]:
        """The examples, by the trainer's argument that they came from."""
        return {"train_dataset": self.train, "eval_dataset": self.validation, "test_dataset": self.test}

    def held_out(self, name: str, dataset: Any) -> list[Example]:
        """The examples of further rows, of which a few may have a class that the task does not know."""
        examples = self._examples(name, dataset, self._read_held_out(name, dataset))
        if unknown := [example.answers[0] for example in examples if self.classes and example.label is None]:
            problem = f"{len(unknown)} rows of `{name}` have an output outside {list(self.classes)}: {unknown[0]!r}."
            if 2 * len(unknown) > len(examples):
                raise UsageError(problem)
            ranks.report(f"{problem} They count as wrong. `verbalizers` can list all classes.")
        return examples

    def _read_held_out(self, name: str, dataset: Any) -> list[Row]:
        if len(rows := read_rows(name, dataset, self.config, check_options=False)) == 1:
            raise UsageError(f"`{name}` has 1 row, which is too few to compare prompts on.")
        return rows

    def _guess_kind(self, rows: list[Row]) -> str:
        if self._verbalizers or shared_options(rows):
            return "classification"
        if any(row.options for row in rows):
            return "multiple_choice"
        # A class that is once spelt another way is then reported as a clash, and does not change the kind.
        few = are_classes([normalise(str(row.output)) for row in rows])
        return "classification" if few and self.config.metric == "exact_match" else "generation"

    def _examples(self, name: str, dataset: Any, rows: list[Row]) -> list[Example]:
        answers = read_each(name, dataset, lambda given: read_list(given, self.config.answers_column, self.config))
        return [self._example(row, answers[row.number], f"Row {row.number} of `{name}`") for row in rows]

    def _example(self, row: Row, other_answers: tuple[str, ...], where: str) -> Example:
        text, output, metric = row.input, str(row.output), self.config.metric
        if self.kind == "generation":
            answers = tuple(dict.fromkeys([output, *other_answers]))
            if metric in list(BUILT_IN) and any("\n" in answer for answer in answers):
                raise UsageError(
                    f"{where}: its output has several lines, and `{metric}` would compare only the first. Pass a "
                    "function or a metric of `evaluate` as `metric`."
                )
            return Example(text, answers)
        if self.kind == "multiple_choice":
            _check_options(row.options, f"{where}: its `options`")
            text += f"\nOptions : {' | '.join(row.options)}"
        answer, options = self._verbalizers.get(output, output), self.classes or row.options
        if answer not in options and not self._classes_are_guessed:
            way_out = f" `verbalizers` has words for {list(self._verbalizers)}." if self._verbalizers else ""
            raise UsageError(f"{where}: the output {answer!r} is none of {list(options)}.{way_out}")
        return Example(text, (answer,), options)


def _check_options(options: tuple[str, ...], what: str) -> None:
    if len(options) < 2:
        raise UsageError(f"{what} must be two or more texts; got {list(options)}.")
    if len(set(options)) < len(options):
        raise UsageError(f"{what} clash, as {list(options)} holds one text twice.")
