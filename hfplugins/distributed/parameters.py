"""Reading, writing and copying full parameters, however they are sharded."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from . import ranks


def is_partitioned(model: nn.Module) -> bool:
    return any(map(is_partition, model.parameters()))


def is_partition(parameter: Tensor) -> bool:
    """Whether ZeRO-3 holds it."""
    return hasattr(parameter, "ds_id")


def synchronize() -> None:
    """Wait for all streams of this rank's accelerator, if it has one."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def local_weight(parameter: Any) -> Tensor:
    """What this rank holds of a parameter."""
    own = getattr(parameter, "ds_tensor", parameter).detach()
    if is_partition(parameter):  # an older ZeRO-3 pads it with whatever the memory held, which may be NaN
        start = own.numel() * torch.distributed.get_rank(parameter.ds_process_group)
        own.data[max(parameter.ds_numel - start, 0) :] = 0
    return own.to_local() if isinstance(own, DTensor) else own


@torch.no_grad()
def full_tensor(parameter: Any) -> Tensor:
    """A parameter's value, however it is sharded. Every rank must call."""
    if isinstance(parameter, DTensor):
        return parameter.full_tensor()
    if not is_partition(parameter):
        return parameter.detach()
    own = parameter.ds_tensor
    parts = torch.zeros(ranks.world_size(), own.numel(), dtype=own.dtype, device=parameter.device)
    parts[ranks.rank()] = own
    return ranks.all_reduce(parts).flatten()[: parameter.ds_numel].view(parameter.ds_shape)


@torch.no_grad()
def overwrite(parameter: Any, full: Tensor) -> None:
    """Set a frozen parameter, however it is sharded, from the same full tensor on every rank."""
    if isinstance(parameter, DTensor):
        full = distribute_tensor(full, parameter.device_mesh, parameter.placements, src_data_rank=None)
    elif is_partition(parameter):
        length = parameter.ds_tensor.numel()
        full = full.flatten()[ranks.rank() * length :][:length]
        parameter.ds_tensor[: len(full)].copy_(full)
        synchronize()  # the stream that gathers does not wait for the one that wrote
        return
    parameter.copy_(full)


def gathered(parameters: Iterable[nn.Parameter], *, writing: bool = False) -> AbstractContextManager[object]:
    """A context in which ZeRO-3 has gathered these parameters. With `writing`, the first rank's writes are kept."""
    if not (partitioned := list(filter(is_partition, parameters))):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(partitioned, modifier_rank=0 if writing else None)


def full_state_dict(model: nn.Module, *, trainable_only: bool = False) -> dict[str, Tensor]:
    """The state dict. Under ZeRO-3 it is gathered a tensor at a time, to the first rank's CPU, and all must call."""
    state = model.state_dict(keep_vars=True)
    copies: dict[int, Tensor] = {}  # tied weights stay one tensor
    for tensor in state.values():
        if id(tensor) not in copies and is_partition(tensor) and (tensor.requires_grad or not trainable_only):
            with gathered([tensor]):
                copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if ranks.rank() == 0 else torch.empty(0)
    return {name: copies.get(id(tensor), tensor.detach()) for name, tensor in state.items()}


def frozen_copy(model: nn.Module, *, shares_frozen: bool = False) -> Any:
    """A deep copy, which may share the frozen parameters. A partitioned parameter is copied in full, to the CPU."""
    memo: dict[int, Any] = {}
    for parameter in model.parameters():
        if shares_frozen and not parameter.requires_grad:
            memo[id(parameter)] = parameter
        elif is_partition(parameter):
            with gathered([parameter]):
                memo[id(parameter)] = nn.Parameter(parameter.detach().to("cpu", copy=True))
    return copy.deepcopy(model, memo).requires_grad_(False).eval()
