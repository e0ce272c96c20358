"""Lisa, with a share of alignment steps that can be moved up and down as it runs."""

from typing import Any

from ..plugin import Host
from .lisa import LisaCallback

# Alignment steps, and then steps on the training data. No phase is one step, in which Lisa's pull would be 0.
SCHEDULES = ((2, 62), (2, 30), (2, 14), (2, 8), (2, 4), (2, 2), (4, 2), (8, 2))
FIRST = SCHEDULES.index((2, 4))


class AdaptiveLisa(LisaCallback):
    """The guard's own Lisa, which shares its host and is moved along `SCHEDULES` by its checks."""

    def __init__(self, alignment_dataset: Any) -> None:
        aligned, tuned = SCHEDULES[FIRST]
        super().__init__(alignment_dataset, alignment_steps=aligned, finetune_steps=tuned, proximal_warmup=0.0)
        self._level = FIRST

    @property
    def is_aligning(self) -> bool:
        return self._aligning

    @property
    def share(self) -> float:
        return SCHEDULES[self._level][0] / sum(SCHEDULES[self._level])

    def move(self, levels: int) -> None:
        self._level = min(max(self._level + levels, 0), len(SCHEDULES) - 1)
        self.alignment_steps, self.finetune_steps = SCHEDULES[self._level]

    def restart(self, host: Host) -> None:
        """After a rollback. The old anchor would pull toward the weights that were given up."""
        host.weights.snapshot("anchor", retake=True)
        self._aligning, self._steps_in_phase = True, 0

    def setup(self, host: Host) -> None:
        self.move(FIRST - self._level)
        super().setup(host)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"level": self._level}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.move(state["level"] - self._level)

    def _notices(self, host: Host, aligned: int, tuned: int) -> list[str]:
        return []
