"""Stopping a run whose loss or weights are no longer numbers, before it can save them."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from ..data.side_data import Batch
from ..distributed import ranks
from ..distributed.parameters import local_weight
from ..errors import NonFiniteError
from ..isolation import Patches
from .callers import resumed_checkpoint, trainer_frames
from .hooks import plugins_of

# Under fp16 the loss scaler skips a step that overflows, and halves its scale. That many halvings leave none.
_MOST_SKIPPED = 32


class FiniteLossCallback(TrainerCallback):
    """A `FiniteCheck` for a trainer that may have no plugin. With one, the seam has it."""

    def __init__(self) -> None:
        self._patches = Patches()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._patches.close()
        trainer = next(trainer_frames())["self"]
        if not plugins_of(trainer):
            FiniteCheck(trainer).install(self._patches)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._patches.close()


class FiniteCheck:
    """Raises `NonFiniteError`. The stock trainer logs such a loss as 0, and trains and saves on.

    The loss is read at every step. The weights are read where it is not finite, and before they are saved.

    Args:
        recover: Returns True if it has made good a step that was not finite.
    """

    def __init__(self, trainer: Trainer, recover: Callable[[], bool] = bool) -> None:
        self._trainer = trainer
        self._recover = recover
        self._losses: list[Tensor] = []
        self._skipped = 0  # in a row
        self._checkpoint: Path | None = None

    def install(self, patches: Patches) -> None:
        trainer = self._trainer
        self._checkpoint = resumed_checkpoint(trainer)
        patches.wrap(trainer, "training_step", self._training_step)
        patches.wrap(trainer.callback_handler, "on_step_end", self._on_step_end)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer, "_finalize_training", self._finalize_training)

    @property
    def _scales_the_loss(self) -> bool:
        accelerator = self._trainer.accelerator
        return accelerator.scaler is not None or accelerator.mixed_precision == "fp16"

    def _training_step(self, original: Callable[..., Tensor], model: Any, inputs: Batch, *args: Any, **kw: Any) -> Any:
        labels = inputs.get("labels") if hasattr(inputs, "get") else None
        loss = original(model, inputs, *args, **kw)
        finite = loss.detach().isfinite().all()
        if isinstance(labels, Tensor):  # a mean over no labels is NaN too, but its gradient is 0
            finite = finite | (labels == -100).all().to(finite.device)
        self._losses.append(finite)
        return loss

    def _on_step_end(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        finite, self._losses = self._losses, []
        if self._on_all_ranks(finite):
            self._skipped = 0
        elif self._scales_the_loss and self._on_all_ranks(self._finite_weights()):
            self._skipped += 1
            if self._skipped >= min(_MOST_SKIPPED, self._trainer.state.max_steps):
                self._fail(f"The loss was not finite in {self._skipped} steps in a row, up to", "Use bf16 or fp32")
        else:
            self._fail("The loss is not finite at")
        return original(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], model: nn.Module, trial: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._check_weights()
        save(model, trial, **kwargs)
        self._checkpoint = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")

    def _finalize_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_weights()
        return original(*args, **kwargs)

    def _check_weights(self) -> None:
        if not self._on_all_ranks(self._finite_weights()):
            self._fail("The weights are not finite after")

    def _finite_weights(self) -> Iterator[Tensor]:
        for parameter in self._trainer.model.parameters():
            if parameter.requires_grad:
                yield local_weight(parameter).isfinite().all()

    def _on_all_ranks(self, flags: Iterable[Tensor]) -> bool:
        device = self._trainer.args.device
        failed = sum((~flag.to(device) for flag in flags), torch.zeros((), device=device))
        return not ranks.all_reduce(failed).item()

    def _fail(self, what: str, advice: str = "Lower `learning_rate`, or look at the rows of that step") -> None:
        if self._recover() and self._on_all_ranks(self._finite_weights()):
            return
        good = f"The last good checkpoint is {self._checkpoint}" if self._checkpoint else "No checkpoint was saved"
        raise NonFiniteError(
            f"{what} step {self._trainer.state.global_step} (NaN or infinity), so training stops and these weights "
            f"are not saved. {good}. {advice}."
        )
