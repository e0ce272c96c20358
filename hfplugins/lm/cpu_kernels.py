"""Faster linear layers for inference on a CPU."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..isolation import Patches

_MOST_PACKED = 2**29  # weights, of which a second copy is held in the layout that oneDNN reads fastest
_USUAL_ROWS = 64


@contextmanager
def onednn_linears(model: nn.Module, *, packed: bool = True) -> Iterator[None]:
    """For passes without gradients. In fp32 torch calls MKL, which is half as fast as oneDNN on AMD's CPUs.

    Weights that are `packed` first pay off over many passes of few tokens.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    is_usable = is_x86 and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    layers: list[Any] = [layer for layer in model.modules() if is_usable and _is_plain(layer)]
    packs = packed and sum(layer.weight.numel() for layer in layers) <= _MOST_PACKED
    with Patches() as patches:
        for layer in layers:
            weight = layer.weight.detach()
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if packs else weight
            patches.set(layer, "forward", partial(_linear, weight, layer.bias))
        yield


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or "forward" in vars(layer):
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
