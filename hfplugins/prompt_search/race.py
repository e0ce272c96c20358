"""Racing: prompts meet the same rows a few at a time, and one that falls behind is not scored on the rest."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import astuple
from statistics import fmean, stdev
from typing import Any

from ..distributed import ranks
from .target import Outcome, Outcomes, Pair
from .task import Task

Scorer = Callable[[list[Pair]], Outcomes]

MIN_ANSWERED = 0.75  # or a prompt could win by getting answers to the easy rows alone
_BEHIND = 0.5  # standard errors. It is low, since the calls saved buy more prompts
_WEIGHTS = {"classification": (30, 0.01), "multiple_choice": (3, 0.05), "generation": (1, 0)}  # of score and margin


def reward(kind: str, outcome: Outcome) -> float:
    """Most prompts get no free answer right, and the likelihood tells which of them came close."""
    for_score, for_margin = _WEIGHTS[kind]
    return for_score * outcome.score + for_margin * outcome.margin + outcome.likelihood


class Race:
    """Every prompt's outcomes so far, by the number of the row in `task.scored`. All ranks hold the same.

    The leader is the best prompt that has met all rows. Others are measured by their difference from it on the rows
    that they have met, so that a hard row counts against none.
    """

    def __init__(self, task: Task) -> None:
        self._task, self._rows = task, range(len(task.scored))
        self.outcomes: dict[str, dict[int, Outcome | None]] = {}

    def run(self, prompts: Sequence[str], score: Scorer, rng: random.Random, calls: float) -> None:
        """Score these prompts with at most so many calls. Those of the first round are made in any case."""
        running, depth = list(dict.fromkeys(prompts)), self._task.config.first_rows
        order = rng.sample(self._rows, len(self._rows))
        if not self.outcomes:
            # The first leader. Mixed up with the first round, it shows each rank's target many prompts and rows.
            opening = self._missing(running[: ranks.world_size()], order[depth:]) + self._missing(
                running, order[:depth]
            )
            calls -= self._score(random.Random(0).sample(opening, len(opening)), score)
            leader = self._leader()
        else:
            leader = self._leader()
            order.sort(key=lambda row: row not in leader)  # what it got no answer to goes last
            calls -= self._score(self._missing(running, order[:depth]), score)
        while running and depth < len(order):
            ranked = sorted(filter(self._rewards, running), key=lambda prompt: -self._estimate(prompt, leader))
            # Halving bounds the cost where the scores tie, as they do when all are 0.
            running = [prompt for prompt in ranked if not self._is_behind(prompt, leader)][: math.ceil(len(ranked) / 2)]
            depth *= 2
            while running and len(self._missing(running, order[:depth])) > calls:
                running.pop()
            calls -= self._score(self._missing(running, order[:depth]), score)

    def finish(self, prompts: Sequence[str], score: Scorer, calls: float) -> None:
        """Score on all rows as many of these prompts as so many calls allow."""
        fitting = [prompt for count, prompt in enumerate(prompts, 1) if count * len(self._rows) <= calls]
        self._score(self._missing(fitting, self._rows), score)

    def rewards(self, prompts: Sequence[str]) -> list[float | None]:
        """Each prompt's estimated mean reward on all rows, or None if it got too few answers."""
        leader = self._leader()
        return [self._estimate(prompt, leader) if self._is_answered(prompt) else None for prompt in prompts]

    def standing(self, prompt: str) -> float:
        """The reward that a prompt has earned for certain, if each row that it has not met is as bad as any was."""
        worst = min(each for other in self.outcomes for each in self._rewards(other).values())
        unmet = len(self._rows) - len(self.outcomes[prompt])
        return fmean([*self._rewards(prompt).values(), *[worst] * unmet])

    def state_dict(self) -> dict[str, Any]:
        return {
            prompt: [[row, *(astuple(outcome) if outcome else ())] for row, outcome in own.items()]
            for prompt, own in self.outcomes.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.outcomes = {
            prompt: {row: Outcome(*fields) if fields else None for row, *fields in own} for prompt, own in state.items()
        }

    def _score(self, missing: Sequence[tuple[str, int]], score: Scorer) -> int:
        if missing:
            found = score([(prompt, self._task.scored[row]) for prompt, row in missing])
            for (prompt, row), outcome in zip(missing, found, strict=True):
                self.outcomes.setdefault(prompt, {})[row] = outcome
        return len(missing)

    def _missing(self, prompts: Sequence[str], rows: Sequence[int]) -> list[tuple[str, int]]:
        return [(prompt, row) for prompt in prompts for row in rows if row not in self.outcomes.get(prompt, ())]

    def _rewards(self, prompt: str) -> dict[int, float]:
        return {row: reward(self._task.kind, outcome) for row, outcome in self.outcomes[prompt].items() if outcome}

    def _is_answered(self, prompt: str) -> bool:
        """Rows that no prompt got an answer to do not count against it."""
        answerable = [row for row in self.outcomes[prompt] if any(own.get(row) for own in self.outcomes.values())]
        return len(self._rewards(prompt)) >= max(MIN_ANSWERED * len(answerable), 1)

    def _leader(self) -> dict[int, float]:
        """The leader's rewards, by row. Before the first prompt has met all rows, there are none."""
        finished = [prompt for prompt, own in self.outcomes.items() if len(own) == len(self._rows)]
        rewards = map(self._rewards, filter(self._is_answered, finished))
        return max(rewards, key=lambda own: fmean(own.values()), default={})

    def _gaps(self, prompt: str, leader: dict[int, float]) -> list[float]:
        return [reward - leader[row] for row, reward in self._rewards(prompt).items() if row in leader]

    def _estimate(self, prompt: str, leader: dict[int, float]) -> float:
        gaps = self._gaps(prompt, leader)
        return fmean(leader.values()) + fmean(gaps) if gaps else fmean(self._rewards(prompt).values())

    def _is_behind(self, prompt: str, leader: dict[int, float]) -> bool:
        gaps = self._gaps(prompt, leader)
        return len(gaps) > 1 and fmean(gaps) < -_BEHIND * stdev(gaps) / math.sqrt(len(gaps))
