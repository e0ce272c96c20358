"""The frozen model that follows the prompts, and how its answers become scores."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ..distributed import ranks
from ..errors import UsageError
from ..messages import explained
from .config import StablePromptConfig, fill_template
from .metrics import find_metric, match_option
from .task import Example

Pair = tuple[str, Example]  # a prompt, and an example that it is used on


@dataclass(frozen=True)
class Outcome:
    """How the target did on one example. Of a target that returns only text, the probabilities are not known."""

    score: float
    margin: float = 0.0  # the true class's probability, less the likeliest other's
    log_probability: float = 0.0  # of the true class
    unmatched: bool = False  # whether the answer named no class
    likelihood: float = 0.0  # of a free answer: the geometric mean probability of its tokens, where that was asked for


Outcomes = Sequence[Outcome | None]  # None stands for no answer


class Target(ABC):
    """What a `LocalTarget` and a `ServedTarget` share."""

    def __init__(self, config: StablePromptConfig) -> None:
        self.config = config
        self._metric = find_metric(config.metric)
        self._has_answered = False

    @abstractmethod
    def check_example(self, example: Example) -> None:
        """Raise if the target could not be scored on this example."""

    @abstractmethod
    def outcomes(self, texts: Sequence[str], examples: Sequence[Example], *, in_race: bool) -> Outcomes:
        """Run the target on the examples' texts, which hold their prompts."""

    def running(self) -> AbstractContextManager[object]:
        """The context in which the target can run, which under ZeRO-3 every rank must enter."""
        return nullcontext()

    def changed(self) -> bool:
        """Whether the target has also answered under other settings in this `output_dir`."""
        return False

    def truncate(self, prompt: str) -> str:
        """The prompt, less any end for which the longest checked example leaves no room."""
        return prompt

    def check(self, name: str, examples: Sequence[Example]) -> None:
        """Check a dataset, and try the metric on it, before the search starts."""
        if not examples[0].options:
            self._metric(examples[0].answers[0], examples[0].answers[0])
        with self.running():
            for index, example in enumerate(examples):
                with explained(f"Row {index} of `{name}`", UsageError):
                    self.check_example(example)

    def score(self, pairs: Sequence[Pair], *, in_race: bool = False) -> Outcomes:
        """The outcome of each pair. Every rank must call it, each with its own pairs or with none.

        Outcomes `in_race` have their `likelihood`. Most of them may be missing though the target works, since a race
        can send one bad prompt alone, or a few hard rows.
        """
        texts, examples = [self.text(*pair) for pair in pairs], [example for _, example in pairs]
        with self.running(), ranks.failing_together():
            outcomes = self.outcomes(texts, examples, in_race=in_race) if pairs else []
            missing = outcomes.count(None)
            self._has_answered |= missing < len(pairs)
            if 2 * missing > len(pairs) and not (in_race and self._has_answered):
                raise UsageError(
                    f"For {missing} of {len(pairs)} texts, the target was still reasoning when it had to stop, so its "
                    "answer never began. Switch its reasoning off, or give it room for more tokens."
                )
        return outcomes

    def score_across_ranks(self, pairs: Sequence[Pair], *, in_race: bool = False) -> Outcomes:
        """As `score`, for pairs that are the same on every rank. The ranks split the work."""
        size = math.ceil(len(pairs) / ranks.world_size())
        return ranks.concat(self.score(pairs[ranks.rank() * size :][:size], in_race=in_race))

    def text(self, prompt: str, example: Example) -> str:
        """What the target reads."""
        text = fill_template(self.config.template, prompt=prompt, input=example.input)
        return text if prompt else text.lstrip()

    def grade(self, answer: str | None, example: Example) -> Outcome | None:
        """The outcome of a written answer."""
        if answer is None:
            return None
        if not example.options:
            return Outcome(max(self._metric(answer.strip(), accepted) for accepted in example.answers))
        choice = match_option(answer, example.options)
        return Outcome(float(choice is not None and choice == example.label), unmatched=choice is None)
