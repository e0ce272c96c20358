"""What kind of trainer this is, and the set-ups that are refused before step one."""

import transformers
from transformers import Trainer

from ..errors import UsageError

_INTERNALS = (
    "_evaluate",
    "_finalize_training",
    "_get_num_items_in_batch",
    "_maybe_log_save_evaluate",
    "_run_epoch",
    "_save_checkpoint",
    "_save_rng_state",
    "get_batch_samples",
    "loss_is_scaled_for_ga",
)


def is_trl(trainer: Trainer, *names: str) -> bool:
    """Whether the trainer is or extends one of TRL's, or one of those named. It spares importing TRL."""
    return any(_from_trl(cls) and (not names or cls.__name__ in names) for cls in type(trainer).__mro__)


def generates(trainer: Trainer) -> bool:
    """Whether its batches are prompts that `_prepare_inputs` completes and buffers, as in GRPO and RLOO."""
    return any(_from_trl(cls) and "_prepare_inputs" in vars(cls) for cls in type(trainer).__mro__)


def check_trainer(trainer: Trainer) -> None:
    if missing := [name for name in _INTERNALS if not hasattr(trainer, name)]:
        raise UsageError(
            f"The Trainer of transformers {transformers.__version__} has no {', '.join(missing)}, which plugins "
            "rely on. Install a version that docs/compatibility.md lists."
        )
    if trainer.args.n_gpu > 1:
        raise UsageError(
            "Several GPUs are visible to one process, so the trainer would use DataParallel, which is not supported. "
            "Start it with `accelerate launch` or `torchrun`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UsageError("Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.")


def check_batch_choice(trainer: Trainer, plugin: str) -> None:
    if generates(trainer):
        raise UsageError(
            f"{plugin} replaces batches, and {type(trainer).__name__} generates and buffers its own, so the two "
            "cannot work together. A plugin that only adds to the gradient, such as EWCCallback, can."
        )


def check_gradient_edits(trainer: Trainer, plugin: str) -> None:
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if (kind := type(optimizer).__name__) in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer"):
        raise UsageError(
            f"{plugin} adds to the gradient, and {kind} updates each weight during backward, before it can. "
            "Choose an `optim` that is neither LOMO nor layer-wise."
        )


def _from_trl(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "trl"
