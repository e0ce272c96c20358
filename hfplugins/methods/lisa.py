"""Lisa (Huang et al. 2024, arXiv 2405.18641): alternate alignment and fine-tuning, and stay near each switch."""

import math
from typing import Any

from ..data.side_data import Batch
from ..errors import UsageError, check_count, check_number
from ..lm.rows import check_dataset
from ..plugin import Host, Plugin


class LisaCallback(Plugin):
    """Lisa alternates steps on your data with steps on alignment data, and pulls the weights toward the last switch.

    Use it while fine-tuning an aligned model, if you have some of the data that aligned it.

    Args:
        alignment_dataset: Chat, prompt-completion or tokenised rows. It may be None with `alignment_steps=0`.
        rho: The strength of the pull toward the weights at the last switch. 0 is the paper's BSO.
        alignment_steps: The length of an alignment phase. Its steps make a run of epochs longer, and count toward
            `max_steps`.
        finetune_steps: The length of a phase on the training data. Set both counts or neither.
        proximal_warmup: The share of the run that goes without the pull.
    """

    def __init__(
        self,
        alignment_dataset: Any,
        *,
        rho: float = 1.0,
        alignment_steps: int | None = None,
        finetune_steps: int | None = None,
        proximal_warmup: float = 0.1,
    ) -> None:
        if (alignment_steps is None) != (finetune_steps is None):
            raise UsageError("Set both `alignment_steps` and `finetune_steps`, or neither.")
        if alignment_steps is not None and finetune_steps is not None:
            alignment_steps = check_count("alignment_steps", alignment_steps, least=0)
            finetune_steps = check_count("finetune_steps", finetune_steps)
        if alignment_steps != 0:
            check_dataset("alignment_dataset", alignment_dataset)
        self.alignment_dataset = alignment_dataset
        self.rho = check_number("rho", rho)
        self.alignment_steps = alignment_steps
        self.finetune_steps = finetune_steps
        self.proximal_warmup = check_number("proximal_warmup", proximal_warmup, below=1)

    def setup(self, host: Host) -> None:
        self._asked_steps, self._grows = host.total_steps, host.can_grow
        aligned, tuned = self._phase_lengths()
        if aligned >= host.total_steps and not self._grows:
            raise UsageError(
                f"The run has {host.total_steps} step(s) and Lisa begins with {aligned} alignment step(s), so it "
                "would never reach the training data. Train for longer, or lower `alignment_steps`."
            )
        self._aligning, self._steps_in_phase, self._position = aligned > 0, 0, 0
        self._switched_at: int | None = None
        self._data = host.side_data(self.alignment_dataset, name="alignment_dataset") if aligned else None
        self._anchor = host.weights.snapshot("anchor", retake=self._aligning and host.step == 0)
        for message in self._notices(host, aligned, tuned):
            host.report(message)

    def steps_to_add(self, host: Host, rest: int) -> int:
        aligned, tuned = self._phase_lengths()
        left = max((aligned if self._aligning else tuned) - self._steps_in_phase, 0)
        first, beyond = (left, rest - tuned) if self._aligning else (0, rest - left)
        return rest and first + math.ceil(max(beyond, 0) / tuned) * aligned

    def choose_batches(self, host: Host, batches: list[Batch]) -> list[Batch]:
        aligned, tuned = self._phase_lengths()
        if self._steps_in_phase >= (aligned if self._aligning else tuned) and (self._aligning or aligned > 0):
            host.log(drift=host.weights.squared_distance(self._anchor))
            host.weights.snapshot("anchor", retake=True)
            self._aligning, self._steps_in_phase, self._switched_at = not self._aligning, 0, host.step
        if not self._aligning:
            return batches
        if self._data is None:  # `alignment_steps` was 0 when the run began
            self._data = host.side_data(self.alignment_dataset, name="alignment_dataset")
        self._data.position = self._position
        batches = self._data.draw(len(batches))
        self._position = self._data.position
        return batches

    def before_update(self, host: Host) -> None:
        has_moved = host.step != self._switched_at
        pulls = self.rho > 0 and has_moved and host.step > self.proximal_warmup * host.total_steps
        host.log(penalty=host.weights.pull(self._anchor, self.rho, measure="penalty").penalty if pulls else 0.0)

    def after_update(self, host: Host) -> None:
        self._steps_in_phase += 1
        host.log(phase=float(self._aligning))
        host.log(**{"alignment_loss" if self._aligning else "finetune_loss": host.step_loss})

    def state_dict(self) -> dict[str, Any]:
        return {"aligning": self._aligning, "steps_in_phase": self._steps_in_phase, "position": self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._aligning, self._steps_in_phase = state["aligning"], state["steps_in_phase"]
        self._position = state["position"]

    def _phase_lengths(self) -> tuple[int, int]:
        if self.alignment_steps is not None and self.finetune_steps is not None:
            return self.alignment_steps, self.finetune_steps
        period = min(max(self._asked_steps // 10, 2), 1000)
        aligned = max(1, period // 10)
        return aligned, period - aligned

    def _notices(self, host: Host, aligned: int, tuned: int) -> list[str]:
        total, notices = host.total_steps, []
        if aligned and self._grows:
            added = math.ceil(total / tuned) * aligned
            notices.append(
                f"{added} steps on alignment data ({aligned} in every {aligned + tuned}) join the {total} on the "
                f"training data, so the run has {total + added}."
            )
            total += added
        elif aligned:
            periods, rest = divmod(total, aligned + tuned)
            replaced = periods * aligned + min(rest, aligned)
            notices.append(
                f"{replaced} of {total} steps train on alignment data ({aligned} in every {aligned + tuned}), in "
                f"place of up to {replaced * host.rows_per_step} training rows. To train on as many rows as without "
                f"Lisa, multiply `max_steps` by {(aligned + tuned) / tuned:.3g}."
            )
        if aligned == 1 and tuned + 1 >= total:
            notices.append("only step 0 aligns, which does nothing under a learning-rate warm-up.")
        if self.rho == 0 and not aligned:
            notices.append("`rho` and `alignment_steps` are 0, so training is not changed.")
        elif self.rho > 0 and total - 1 <= self.proximal_warmup * total:
            notices.append("the run ends within `proximal_warmup`, so `rho` has no effect.")
        elif self.rho > 0 and aligned == tuned == 1:
            notices.append("every step begins a phase and starts at its anchor, so `rho` has no effect.")
        return notices
