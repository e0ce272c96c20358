"""Turning each back end on, telling which one really ran, and gathering the weights from it."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import AutocastKwargs, DistributedType, PartialState
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from .case import Case

# `fsdp2` is accelerate's, which `fsdp=True` selects. `fsdp2_loaded` is sharded by `from_pretrained`.
PARALLEL = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]
OFFLOADED = ["zero2_offload", "zero3_offload"]
LOSS_SCALE = 2**8

_LINEAR = torch.nn.functional.linear


def world_size(case: Case) -> int:
    return 1 if case.backend == "single" else 2


def training_arguments(case: Case) -> dict[str, Any]:
    arguments: dict[str, Any] = {"bf16": case.precision == "bf16"}
    if case.backend == "fsdp2":
        config = {"version": 2, "activation_checkpointing": case.checkpointing == "fsdp"}
        return {**arguments, "fsdp": True, "fsdp_config": config}
    if not case.backend.startswith("zero"):
        return arguments
    zero: dict[str, Any] = {"stage": int(case.backend[4]), "reduce_bucket_size": 2000, "allgather_bucket_size": 2000}
    if zero["stage"] == 3:
        threshold = 100 if case.backend == "zero3_persistent" else 0  # smaller parameters stay gathered
        zero |= {"stage3_param_persistence_threshold": threshold, "stage3_gather_16bit_weights_on_model_save": True}
    if case.backend in OFFLOADED:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
    }
    if case.precision == "fp16":  # its own fp16 mode needs a CPU with fp16 instructions; this one scales the loss too
        config["torch_autocast"] = {"enabled": True, "dtype": "float16"}
    return {**arguments, "deepspeed": config}


def set_multi_gpu_type() -> None:
    """Accelerate offers FSDP and tensor parallelism only to GPUs, although nothing in them needs one."""
    PartialState().distributed_type = DistributedType.MULTI_GPU


def reload_sharded(case: Case, model: Any, folder: Path) -> Any:
    """Call it once the training arguments exist. It loads the model again where loading is what shards it."""
    if case.backend == "fsdp2":
        set_multi_gpu_type()
    if not case.backend.startswith(("zero3", "fsdp2_loaded")):
        return model
    model.save_pretrained(folder)
    PartialState().wait_for_everyone()
    sharding = {"distributed_config": DistributedConfig(fsdp_size=2)} if case.backend == "fsdp2_loaded" else {}
    return type(model).from_pretrained(folder, **sharding)


def add_loss_scaler(trainer: Trainer, autocast: bool) -> None:
    """Accelerate builds a scaler only for GPUs. This one is real, and doubles its scale after every step."""
    trainer.accelerator.scaler = torch.amp.GradScaler(
        trainer.args.device.type, init_scale=LOSS_SCALE, growth_interval=1
    )
    trainer.accelerator.native_amp = True
    trainer.accelerator.autocast_handler = AutocastKwargs(enabled=autocast)
    trainer.accelerator.state._mixed_precision = "fp16"


def reset() -> None:
    """Forget what the last case left in globals, so that one process can run any cases in any order."""
    unset_hf_deepspeed_config()
    torch.nn.functional.linear = _LINEAR  # ZeRO-3 replaces it for good, with one that rounds differently in bf16
    for name in [name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_"))]:
        del os.environ[name]


def detect_backend(trainer: Trainer) -> str:
    """The back end that a trainer has trained on, judged from its model and optimizer."""
    wrapped = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    parameters = list(trainer.model.parameters())
    if trainer.args.world_size == 1:
        return "single"
    if type(wrapped).__name__ == "DeepSpeedEngine":
        stage, optimizer = wrapped.zero_optimization_stage(), wrapped.optimizer
        assert stage < 3 or all(p.ds_tensor.numel() < p.ds_numel for p in parameters)
        if stage == 3 and any(p.ds_persist for p in parameters):
            return "zero3_persistent"
        offloaded = getattr(optimizer, "offload_optimizer" if stage == 3 else "cpu_offload", False)
        return f"zero{int(stage)}" + "_offload" * bool(offloaded)
    if any(isinstance(p, DTensor) and p.to_local().numel() < p.numel() for p in parameters):
        return "fsdp2" if trainer.is_fsdp_enabled else "fsdp2_loaded"
    return "ddp" if isinstance(wrapped, DistributedDataParallel) else "unknown"


def gather_weights(model: Any) -> dict[str, Tensor]:
    """Copies of the trainable weights that the model computes with, or of their masters if those are more exact."""
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            plain = name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
            weights[plain] = _gather(parameter).cpu()
    return weights


def _gather(parameter: Any) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.detach().full_tensor().clone()
    gathering: Any = nullcontext()
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
        import deepspeed

        if parameter.dtype != torch.float32:
            return deepspeed.utils.safe_get_full_fp32_param(parameter).detach().clone()
        gathering = deepspeed.zero.GatheredParameters(parameter)
    with gathering:
        return parameter.detach().clone()
