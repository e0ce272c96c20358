"""Leaving out an optimizer step whose loss or gradient is not finite, in the same way on every back end."""

from typing import Any

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed import ranks
from ..errors import NonFiniteError
from ..isolation import Patches
from ..plugin import Host, Plugin

_MOST_IN_A_ROW = 20


class SkipPlugin(Plugin):
    """A skipped step leaves the weights and the optimizer's moments as they were, and counts for the schedule."""

    skipped = 0

    def setup(self, host: Host) -> None:
        self.skipped = self._in_a_row = 0
        self._losses: list[Tensor] = []
        self._patches = Patches()

    def adjust_loss(self, host: Host, batch: Batch, loss: Tensor) -> Tensor:
        self._losses.append(loss.detach())
        return loss

    def before_update(self, host: Host) -> None:
        checked, self._losses = self._losses, []
        if host.run.update.loss_scale == 1:  # otherwise an overflow is routine, and the loss scaler must see it
            checked += [gradient.sum(dtype=torch.float32) for gradient in host.run.gradients]
        if all(ranks.gather(bool(torch.stack([each.to(checked[0].device) for each in checked]).isfinite().all()))):
            self._in_a_row = 0
        else:
            self._count(host)
            host.run.skip_update(self._patches)

    def after_update(self, host: Host) -> None:
        self._patches.close()

    def recover_from_nan(self, host: Host) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._in_a_row = state["skipped"], state["in_a_row"]

    def _count(self, host: Host) -> None:
        self.skipped, self._in_a_row = self.skipped + 1, self._in_a_row + 1
        if self._in_a_row >= min(_MOST_IN_A_ROW, host.total_steps):
            host.model.zero_grad()
            raise NonFiniteError(
                f"The loss or gradient was not finite in {self._in_a_row} steps in a row, so nothing trains. "
                "Lower `learning_rate`, or avoid fp16."
            )
        if self._in_a_row == 1:
            ranks.report(f"Step {host.step + 1} is skipped: its loss or gradient is not finite.")
