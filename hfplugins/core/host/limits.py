"""What kind of trainer this is, and the set-ups that are refused before step one."""

import transformers
from transformers import PreTrainedModel, Trainer

from .. import ranks
from ..errors import UsageError

_INTERNALS = (
    "_evaluate",
    "_finalize_training",
    "_get_num_items_in_batch",
    "_load_best_model",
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
    _check_node_disks(trainer)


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


def check_scoring(trainer: Trainer, plugin: str) -> None:
    if getattr(trainer.args, "use_vllm", False):
        raise UsageError(
            f"The {plugin} plugin scores or swaps weights between steps, and vLLM would go on generating from its "
            "older copy of them. Turn `use_vllm` off."
        )


def _check_node_disks(trainer: Trainer) -> None:
    """Of all that a resumed run reads, each node gets a copy only under DDP with an adapter."""
    args = trainer.args
    resumable = (args.save_strategy != "no" or args.enable_jit_checkpoint) and not args.save_only_model
    if not (args.save_on_each_node and resumable and sum(ranks.gather(args.should_save)) > 1):
        return
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or isinstance(model, PreTrainedModel):
        raise UsageError(
            "With `save_on_each_node`, the trainer would leave some nodes without files that it needs to resume, "
            "unless an adapter is trained under DDP. Turn it off and put `output_dir` on a disk that the nodes "
            "share, or give up resuming with `save_only_model`."
        )


def _from_trl(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "trl"
