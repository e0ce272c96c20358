"""Faster linear layers for inference on a CPU."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..isolation import Patches


@contextmanager
def onednn_linears(model: nn.Module) -> Iterator[None]:
    """For passes without gradients. In fp32 torch calls MKL, which is half as fast as oneDNN on AMD's CPUs."""
    is_usable = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    with Patches() as patches:
        for layer in model.modules() if is_usable and torch.backends.mkldnn.enabled else ():
            is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)
            if is_plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
                patches.set(layer, "forward", partial(_linear, layer))
        yield


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or torch.is_grad_enabled():
        return nn.Linear.forward(layer, inputs)
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")
