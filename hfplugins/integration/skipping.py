"""Leaving out an optimizer step whose loss or gradient is not finite, in the same way on every back end."""

from typing import Any

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed import ranks
from ..distributed.optimizers import innermost
from ..errors import NonFiniteError
from ..isolation import Patches
from ..plugin import Plugin

_MOST_IN_A_ROW = 20


class SkipPlugin(Plugin):
    """The weights and the optimizer's moments stay as they were. The step counts, also for the schedule."""

    skipped = 0

    def setup(self, host: Any) -> None:
        self.skipped = self._in_a_row = 0
        self._losses: list[Tensor] = []
        self._patches = Patches()

    def adjust_loss(self, host: Any, batch: Batch, loss: Tensor) -> Tensor:
        self._losses.append(loss.detach())
        return loss

    def before_update(self, host: Any) -> None:
        seam, layout = host._seam, host._seam.layout
        gradients = [layout.gradient(name) for name in layout.parameters if layout.has_gradient(name)]
        checked, self._losses = self._losses, []
        if seam.update.loss_scale == 1:  # otherwise an overflow is routine, and the loss scaler must see it
            checked += [gradient.sum(dtype=torch.float32) for gradient in gradients]
        if all(ranks.gather(bool(torch.stack([each.to(checked[0].device) for each in checked]).isfinite().all()))):
            self._in_a_row = 0
            return
        self._count(host)
        if seam.engine is None and seam.trainer.accelerator.scaler is not None:
            gradients[0].fill_(torch.nan)  # the scaler holds the optimizer's own `step`, and skips for this
            return
        for gradient in gradients:  # only some of DeepSpeed's optimizers look for such values
            gradient.zero_()
        optimizer = innermost(seam.trainer.optimizer if seam.engine is None else seam.engine.optimizer)
        self._patches.wrap(optimizer, "step", lambda *args, **kwargs: None)

    def after_update(self, host: Any) -> None:
        self._patches.close()

    def recover_from_nan(self, host: Any) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped, self._in_a_row = state["skipped"], state["in_a_row"]

    def _count(self, host: Any) -> None:
        self.skipped, self._in_a_row = self.skipped + 1, self._in_a_row + 1
        if self._in_a_row >= min(_MOST_IN_A_ROW, host.total_steps):
            host.model.zero_grad()
            raise NonFiniteError(
                f"The loss or gradient was not finite in {self._in_a_row} steps in a row, so nothing trains. "
                "Lower `learning_rate`, or avoid fp16."
            )
        if self._in_a_row == 1:
            ranks.report(f"Step {host.step + 1} is skipped: its loss or gradient is not finite.")
