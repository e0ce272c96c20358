"""The back ends that are refused. The rules take plain facts, so they also judge a recipe before its launch."""

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError


def check_layout(
    *, fsdp1: bool = False, nvme: bool = False, experts_or_muon: bool = False, unknown_optimizer: str | None = None
) -> None:
    """For a plugin that reads or changes weights."""
    if fsdp1:
        raise UsageError("FSDP1 is not supported. Set `fsdp_version: 2`.")
    if nvme:
        raise UsageError("NVMe offload keeps the weights out of a plugin's reach. Offload to `cpu` instead.")
    if experts_or_muon:
        raise UsageError("DeepSpeed's expert parallelism and its Muon optimizer are not supported. Turn them off.")
    if unknown_optimizer:
        raise UsageError(f"DeepSpeed's {unknown_optimizer} is not supported. Use plain ZeRO stage 2 or 3.")


def check_own_loop(trainer: str, *, other_backend: bool) -> None:
    """For the trainers of this package that sample or keep a cache."""
    if other_backend:
        raise UsageError(f"{trainer} runs on one process, DDP or DeepSpeed. To shard the model, use ZeRO-3.")


def check_engine_config(config: Mapping[str, Any]) -> None:
    """For a loop that hands DeepSpeed its optimizer."""
    if own := sorted({"optimizer", "scheduler"} & config.keys()):
        raise UsageError(f"Remove `{own[0]}` from the DeepSpeed config. The trainer's constructor takes one.")
