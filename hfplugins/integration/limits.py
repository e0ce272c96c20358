"""What kind of trainer this is, and the set-ups that are refused before step one.

The rules that take plain facts also judge a recipe, whose trainer and engine do not exist yet.
"""

import re

import transformers
from transformers import PreTrainedModel, Trainer, TrainingArguments

from ..compat import require_whole_gradients
from ..distributed import ranks
from ..errors import UsageError

# The private members of `Trainer` that are wrapped, called or read. Whether its loop uses them shows as it runs.
_INTERNALS = """
    _created_lr_scheduler _determine_best_metric _evaluate _finalize_training _get_collator_with_removed_columns
    _get_num_items_in_batch _get_output_dir _load_best_model _maybe_log_save_evaluate _prepare_input _prepare_inputs
    _push_from_checkpoint _run_epoch _save_checkpoint _save_rng_state _train_batch_size
"""


def is_trl(trainer: Trainer, *names: str) -> bool:
    """Whether the trainer is or extends one of TRL's, or one of those named. It spares importing TRL."""
    return any((name := _name_in_trl(cls)) and (not names or name in names) for cls in type(trainer).__mro__)


def generates(trainer: Trainer) -> bool:
    """Whether its batches are prompts that `_prepare_inputs` completes and buffers, as in GRPO and RLOO."""
    return any(_name_in_trl(cls) and "_prepare_inputs" in vars(cls) for cls in type(trainer).__mro__)


def unrecognised(surprise: str) -> UsageError:
    return UsageError(
        f"This hfplugins does not recognise the Trainer of transformers {transformers.__version__}: {surprise}. "
        "Upgrade hfplugins, or install transformers 5.27.1, which it was tested with."
    )


def check_trainer(trainer: Trainer) -> None:
    if missing := [name for name in _INTERNALS.split() if not hasattr(trainer, name)]:
        raise unrecognised(f"it has no `{missing[0]}`")
    if trainer.args.n_gpu > 1:
        raise UsageError(
            "Several GPUs are visible to one process, so the trainer would use DataParallel, which is not supported. "
            "Start it with `accelerate launch` or `torchrun`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    check_parallelism(trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())
    require_whole_gradients(trainer)
    if trainer.args.save_on_each_node:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        is_copied = not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or isinstance(model, PreTrainedModel))
        check_node_disks(trainer.args, sum(ranks.gather(trainer.args.should_save)), adapter_under_ddp=is_copied)


def check_parallelism(ranks_per_pass: int) -> None:
    if ranks_per_pass > 1:
        raise UsageError("Tensor, context and sequence parallelism are not supported. Use DDP, ZeRO or FSDP2.")


def check_batch_choice(trainer: Trainer, plugin: str) -> None:
    if generates(trainer):
        raise UsageError(
            f"{plugin} replaces batches, and {type(trainer).__name__} generates and buffers its own, so the two "
            "cannot work together. A plugin that only adds to the gradient, such as EWCCallback, can."
        )


def check_gradient_edits(trainer: Trainer, plugin: str) -> None:
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    check_optimizer(type(optimizer).__name__, plugin)


def check_optimizer(kind: str, plugin: str) -> None:
    """For a plugin that edits gradients. `kind` is the name of a class, or a value of `optim`."""
    if re.fullmatch(r"(ada)?lomo|.*_layerwise|LayerWiseDummyOptimizer", kind, re.IGNORECASE):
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


def check_node_disks(args: TrainingArguments, nodes: int, *, adapter_under_ddp: bool) -> None:
    """Of all that a resumed run reads, each node gets a copy only under DDP with an adapter."""
    resumable = (args.save_strategy != "no" or args.enable_jit_checkpoint) and not args.save_only_model
    if args.save_on_each_node and resumable and nodes > 1 and not adapter_under_ddp:
        raise UsageError(
            "With `save_on_each_node`, the trainer would leave some nodes without files that it needs to resume, "
            "unless an adapter is trained under DDP. Turn it off and put `output_dir` on a disk that the nodes "
            "share, or give up resuming with `save_only_model`."
        )


def _name_in_trl(cls: type) -> str:
    """Empty for a class that is not TRL's. Unsloth writes a copy of each trainer, such as `_UnslothSFTTrainer`."""
    if cls.__module__.partition(".")[0] == "trl":
        return cls.__name__
    return cls.__name__.removeprefix("_Unsloth") if cls.__name__.startswith("_Unsloth") else ""
