"""The trainer's own plugins, which get a round's pairs and the best tester into its checkpoints."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..distributed import ranks
from ..errors import NonFiniteError, UsageError
from ..plugin import Host, Plugin
from .losses import Example


class RoundPlugin(Plugin):
    """Holds the pairs of the round under way.

    Args:
        collect: Gives the examples of a round.
        steps: How many a round has.
        fingerprints: What a resumed run must have in common with this one, by name.
        skips: Gives numbers of which one rises whenever an update is left out.
    """

    def __init__(
        self,
        collect: Callable[[int], list[Example]],
        steps: int,
        fingerprints: dict[str, Any],
        skips: Callable[[], Sequence[float]],
    ) -> None:
        self.examples: list[Example] = []
        self._collect, self._steps, self._fingerprints, self._skips = collect, steps, fingerprints, skips

    @property
    def private_files(self) -> Sequence[str]:  # type: ignore[override]
        """Within a round, a checkpoint's state holds the pairs, which begin with the user's openers."""
        return ("hfplugins/manifest.json",) if self.examples else ()

    def setup(self, host: Host) -> None:
        self.examples, self._has_updated = [], False
        self._skips_before: Sequence[float] = ()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._skips_before = self._skips()
        if not self.examples:
            self.examples = self._collect(state.global_step // self._steps)

    def after_update(self, host: Host) -> None:
        self._has_updated |= all(now <= before for now, before in zip(self._skips(), self._skips_before, strict=True))
        if (host.step + 1) % self._steps == 0:
            self.examples = []

    def after_last_step(self, host: Host) -> None:
        if self._skips_before and not self._has_updated:
            raise NonFiniteError(
                "Every step was skipped, for a loss or gradient that was not finite, so nothing trained. Avoid fp16."
            )

    def state_dict(self) -> dict[str, Any]:
        examples = self.examples if ranks.rank() == 0 else []
        return {"basis": self._fingerprints, "examples": examples, "updated": self._has_updated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        changed = [name for name, value in self._fingerprints.items() if state["basis"].get(name, value) != value]
        if name := ranks.first(next(iter(changed), None)):
            raise UsageError(
                f"The checkpoint is of a run that differs in {name}. Build the trainer as that run did, from the "
                "model that it began with."
            )
        self.examples = [Example(*each) for each in ranks.broadcast(state["examples"])]
        self._has_updated = state.get("updated", True)


class BestPlugin(Plugin):
    """Ends the run on the weights of its best evaluation, of equals the latest. It holds a copy of those that train.

    `is_undone` says whether another plugin has replaced the weights since they were evaluated.
    """

    step: int | None = None

    def __init__(self, metric: str, greater_is_better: bool, is_undone: Callable[[], bool]) -> None:
        self._is_undone = is_undone
        self._metric, self._sign = f"eval_{metric.removeprefix('eval_')}", 1 if greater_is_better else -1

    def setup(self, host: Host) -> None:
        self.step, self._score, self._steps_taken = None, -math.inf, 0
        self._weights = host.weights.snapshot("best")

    def after_update(self, host: Host) -> None:
        self._steps_taken = host.step + 1

    def after_evaluation(self, host: Host, metrics: Mapping[str, float]) -> None:
        if (score := self._sign * metrics[self._metric]) >= self._score and not self._is_undone():
            self.step, self._score = self._steps_taken, score
            host.weights.snapshot("best", retake=True)

    def after_last_step(self, host: Host) -> None:
        if self.step not in (None, self._steps_taken):
            host.weights.restore(self._weights)
            ranks.report(f"The tester of step {self.step} had the best `{self._metric}`, and is the one that is kept.")
            host.log_now(restored_step=self.step)

    def after_training(self, host: Host) -> None:
        if self._steps_taken and self.step is not None and host.step == 0:
            raise UsageError(
                f"No evaluation had a better `{self._metric}` than the untrained tester, so `keep_best` would undo all "
                f"{self._steps_taken} steps. Change `learning_rate`, or turn `keep_best` off."
            )

    def state_dict(self) -> dict[str, Any]:
        score = None if self.step is None else self._score
        return {"step": self.step, "score": score, "taken": self._steps_taken, "by": [self._metric, self._sign]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("by") not in (None, [self._metric, self._sign]):
            raise UsageError(
                f"The checkpoint chose its best tester by `{state['by'][0]}`. Keep `metric_for_best_model` and "
                "`greater_is_better` as they were."
            )
        self.step, self._steps_taken = state["step"], state["taken"]
        self._score = -math.inf if self.step is None else state["score"]
