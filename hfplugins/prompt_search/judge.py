"""From the target's answers to scores and rewards."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from ..distributed import ranks
from ..errors import UsageError
from ..lm.reasoning import after_reasoning
from .config import StablePromptConfig
from .local_target import LocalTarget
from .metrics import check_distinct, find_metric, matching
from .served_target import ServedTarget
from .tasks import Row

_WEIGHTS = {"classification": (30, 0.01), "multiple_choice": (3, 0.05), "generation": (1, 0)}  # of score and margin
_PER_INPUT_WEIGHT = 10
_LEAST_ANSWERED = 0.75  # or a prompt could win by getting answers to the easy rows alone


@dataclass(frozen=True)
class Outcome:
    """How the target did on one row. Of a target that returns only text, the probabilities are not known."""

    score: float
    margin: float = 0.0  # the true class's probability, less the likeliest other's
    log_probability: float = 0.0
    unmatched: bool = False  # whether the answer named no class


def filled(template: str, **values: str) -> str:
    """Other braces stay, in the template and in the values."""
    return re.sub(r"\{(\w+)\}", lambda slot: values.get(slot[1], slot[0]), template)


def answered(outcomes: Sequence[Outcome | None]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome is not None]


def comparable(table: Sequence[Sequence[Outcome | None]]) -> list[list[Outcome]]:
    """Each prompt's outcomes on the same rows. A prompt that got far fewer answers than another has none."""
    found = list(map(answered, table))
    return [own if len(own) >= _LEAST_ANSWERED * max(map(len, found)) else [] for own in found]


def mean_score(outcomes: Sequence[Outcome | None]) -> float:
    return fmean(outcome.score for outcome in answered(outcomes))


def prompt_reward(kind: str, outcomes: Sequence[Outcome]) -> float:
    for_score, for_margin = _WEIGHTS[kind]
    return fmean(for_score * outcome.score + for_margin * outcome.margin for outcome in outcomes)


def rewriting_reward(outcome: Outcome) -> float:
    return _PER_INPUT_WEIGHT * outcome.score + outcome.log_probability


class Judge:
    """`ready` gives the context in which the target can run, which under ZeRO-3 every rank must enter."""

    def __init__(self, target: LocalTarget | ServedTarget, config: StablePromptConfig) -> None:
        self.ready: Callable[[], AbstractContextManager[object]] = nullcontext
        self._target = target
        self._template = config.template
        self._metric = find_metric(config.metric)
        self._longest: tuple[int, Row] | None = None  # of the rows that a model has checked

    @property
    def target_changed(self) -> bool:
        """Whether a served target has also answered under other settings."""
        return isinstance(self._target, ServedTarget) and self._target.cache.has_others

    def check(self, name: str, rows: Sequence[Row]) -> None:
        if not rows[0].options:
            self._metric(rows[0].answers[0], rows[0].answers[0])
        with self.ready():
            for index, row in enumerate(rows):
                try:
                    self._check_row(row)
                except UsageError as error:
                    raise UsageError(f"Row {index} of `{name}`: {error}") from None

    def fitted(self, prompt: str) -> str:
        """The prompt, less any end for which the longest row leaves no room in the target."""
        if isinstance(self._target, ServedTarget) or self._longest is None:
            return prompt
        row = self._longest[1]
        return self._target.fitted(prompt, lambda start: self._text(start, row), row.options)

    def __call__(self, pairs: Sequence[tuple[str, Row]]) -> Sequence[Outcome | None]:
        """Every rank must call it, each with its own prompts and rows, or none. None stands for no answer."""
        with self.ready(), ranks.failing_together():
            outcomes = self._outcomes(pairs) if pairs else []
            if 2 * (missing := outcomes.count(None)) > len(pairs):
                raise UsageError(
                    f"For {missing} of {len(pairs)} texts, the target was still reasoning when it had to stop, so its "
                    "answer never began. Switch its reasoning off, or give it room for more tokens."
                )
            return outcomes

    def shared(self, pairs: Sequence[tuple[str, Row]]) -> Sequence[Outcome | None]:
        """For pairs that are the same on every rank. The ranks split the work."""
        size = math.ceil(len(pairs) / ranks.count())
        return [each for own in ranks.gather(self(pairs[ranks.index() * size :][:size])) for each in own]

    def _check_row(self, row: Row) -> None:
        if isinstance(self._target, ServedTarget):
            check_distinct(row.options, "its options")
            return
        if not row.options:
            self._target.check_reachable(row.answers)
        if (length := self._target.check(self._text("", row), row.options)) > (self._longest or (0,))[0]:
            self._longest = length, row

    def _text(self, prompt: str, row: Row) -> str:
        text = filled(self._template, prompt=prompt, input=row.input)
        return text if prompt else text.lstrip()

    def _outcomes(self, pairs: Sequence[tuple[str, Row]]) -> Sequence[Outcome | None]:
        texts, rows = [self._text(*pair) for pair in pairs], [row for _, row in pairs]
        if rows[0].options and isinstance(self._target, LocalTarget):
            return list(map(_ranked, self._target.log_probabilities(texts, [row.options for row in rows]), rows))
        if isinstance(self._target, LocalTarget):
            return list(map(self._written, self._target.answers(texts), rows))
        replies = self._target.answers(texts, [row.input for row in rows])
        answers = [(reply and after_reasoning(reply)) or None for reply in replies]
        return list(map(self._written, answers, rows))

    def _written(self, answer: str | None, row: Row) -> Outcome | None:
        if answer is None:
            return None
        if not row.options:
            return Outcome(max(self._metric(answer.strip(), accepted) for accepted in row.answers))
        choice = matching(answer, row.options)
        return Outcome(float(choice is not None and choice == row.label), unmatched=choice is None)


def _ranked(scores: Tensor, row: Row) -> Outcome:
    if row.label is None:
        return Outcome(0.0)
    log_p = scores.log_softmax(0).tolist()
    true = log_p.pop(row.label)
    return Outcome(float(true > max(log_p)), math.exp(true) - math.exp(max(log_p)), true)
