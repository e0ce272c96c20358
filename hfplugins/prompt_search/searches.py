"""The two searches: for one prompt that serves all inputs, and for an agent that words a prompt for each."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from ..distributed import ranks
from ..isolation import derive_seed
from .agent import Agent, Draft
from .config import StablePromptConfig
from .judge import Judge, Outcome, answered, comparable, mean_score, prompt_reward, rewriting_reward
from .tasks import Row, Task


@dataclass(frozen=True)
class Round:
    """One rank's samples of one step."""

    drafts: list[Draft]
    rewards: list[float | None]  # None for a prompt that has no score
    outcomes: list[Outcome | None]

    def neutral_rewards(self) -> list[float]:
        """A prompt without a score gets the mean of the others, so that it is neither learnt nor unlearnt."""
        mean = fmean(reward for reward in self.rewards if reward is not None)
        return [mean if reward is None else reward for reward in self.rewards]


@dataclass(frozen=True)
class Score:
    """A prompt's mean over the rows that were answered, or None if those are too few."""

    mean: float | None
    unanswered: int


class Queue:
    """The best distinct prompts, by their mean reward. Those come from different batches, so it is a shortlist."""

    def __init__(self, size: int) -> None:
        self.rewards: dict[str, list[float]] = {}  # best first
        self._size = size

    def offer(self, prompts: Sequence[str], rewards: Sequence[float | None]) -> None:
        """Every rank offers its own, and all keep one queue."""
        for own in ranks.gather(list(zip(prompts, rewards, strict=True))):
            for prompt, reward in own:
                if prompt and reward is not None:
                    self.rewards.setdefault(prompt, []).append(reward)
        self.rewards = dict(sorted(self.rewards.items(), key=lambda entry: -fmean(entry[1]))[: self._size])


class Search:
    """What a step draws follows from the seed and its number, so the frozen agent meets the same rows."""

    def __init__(
        self, config: StablePromptConfig, task: Task, validation: list[Row], agent: Agent, judge: Judge
    ) -> None:
        self._config = config
        self._task = task
        self._validation = validation
        self._agent = agent
        self._judge = judge

    def round(self, step: int) -> Round:
        config, rng = self._config, self._rng("round", step)
        if config.per_input:
            rows = self._own(rng.choices(self._task.train, k=config.prompts_per_step * ranks.count()))
            drafts = self._write([self._agent.query([row]) for row in rows])
            outcomes = self._judge([(draft.text, row) for draft, row in zip(drafts, rows, strict=True)])
            return Round(drafts, [rewriting_reward(each) if each else None for each in outcomes], list(outcomes))
        # A prompt that quotes its demonstrations must gain nothing by it, so it is scored on other rows.
        rows = _some(rng, self._task.train, config.num_demonstrations + config.rows_per_step)
        drafts, table = self._tried(rows[: config.num_demonstrations], rows[config.num_demonstrations :])
        rewards = [prompt_reward(self._task.kind, own) if own else None for own in comparable(table)]
        return Round(drafts, rewards, [outcome for outcomes in table for outcome in outcomes])

    def check(self, step: int) -> float:
        """This rank's mean score on validation rows, of prompts that are sampled now."""
        config, rng = self._config, self._rng("check", step)
        rows = _some(rng, self._validation, config.check_rows)
        if config.per_input:
            return mean_score(self._rewriting_outcomes(rows))
        table = self._tried(_some(rng, self._task.train, config.num_demonstrations), rows)[1]
        return fmean(mean_score(own) for own in comparable(table) if own)

    def scores(self, prompts: Sequence[str], rows: Sequence[Row]) -> list[Score]:
        """Of each prompt, the same on every rank."""
        outcomes = self._judge.shared([(prompt, row) for prompt in prompts for row in rows])
        return _scores(ranks.groups(outcomes, len(rows)))

    def rewritten(self, rows: Sequence[Row]) -> list[str]:
        """The agent's likeliest instruction for each row. Every rank generates equally many, as ZeRO-3 may need."""
        size = math.ceil(len(rows) / ranks.count())
        own = [rows[min(ranks.index() * size + offset, len(rows) - 1)] for offset in range(size)]
        drafts = self._write([self._agent.query([row]) for row in own], greedy=True)
        return [text for texts in ranks.gather([draft.text for draft in drafts]) for text in texts][: len(rows)]

    def rewriting_score(self, rows: Sequence[Row]) -> Score:
        return _scores([self._rewriting_outcomes(rows)])[0]

    def _rewriting_outcomes(self, rows: Sequence[Row]) -> Sequence[Outcome | None]:
        return self._judge.shared(list(zip(self.rewritten(rows), rows, strict=True)))

    def _tried(self, demonstrations: list[Row], rows: list[Row]) -> tuple[list[Draft], list[Sequence[Outcome | None]]]:
        drafts = self._write([self._agent.query(demonstrations)] * self._config.prompts_per_step)
        distinct = list(dict.fromkeys(draft.text for draft in drafts))
        table = ranks.groups(self._judge([(prompt, row) for prompt in distinct for row in rows]), len(rows))
        return drafts, [table[distinct.index(draft.text)] for draft in drafts]

    def _write(self, queries: Sequence[list[int]], *, greedy: bool = False) -> list[Draft]:
        """The target may need more tokens for a prompt than the agent did. What is kept is what the target reads."""
        drafts = self._agent.write(queries, greedy=greedy)
        return [replace(draft, text=self._judge.fitted(draft.text)) for draft in drafts]

    def fitted(self, prompts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(self._judge.fitted, prompts)))

    def _own(self, rows: list[Row]) -> list[Row]:
        return rows[ranks.index() :: ranks.count()]

    def _rng(self, *key: str | int) -> random.Random:
        return random.Random(derive_seed(self._config.seed, *key))


def _scores(table: Sequence[Sequence[Outcome | None]]) -> list[Score]:
    pairs = zip(table, comparable(table), strict=True)
    return [Score(mean_score(own) if own else None, len(asked) - len(answered(asked))) for asked, own in pairs]


def _some(rng: random.Random, rows: list[Row], count: int) -> list[Row]:
    return rng.sample(rows, min(count, len(rows)))
