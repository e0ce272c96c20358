"""Keeping the weights that train in fp32, since half precision rounds small updates away."""

from typing import Any

import torch
from torch import nn

from . import ranks

_HALF = (torch.bfloat16, torch.float16)


def train_in_fp32(model: nn.Module, optimizer: Any, *, autocast: bool) -> None:
    """Cast the trainable weights in place, and the frozen ones too where a forward pass could not mix the two.

    An optimizer from outside `torch.optim` may be made for half precision, so beside one nothing changes.
    """
    half = {name: p for name, p in model.named_parameters() if p.requires_grad and p.dtype in _HALF}
    is_special = optimizer is not None and (optimizer.state or not type(optimizer).__module__.startswith("torch.optim"))
    if not half or is_special:
        return
    mixes = autocast or all(".lora_A." in name or ".lora_B." in name for name in half)  # LoRA casts its own input
    for tensor in half.values() if mixes else (*model.parameters(), *model.buffers()):
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()
    ranks.report(f"The {'trainable weights are' if mixes else 'model is'} cast to fp32, so that small updates count.")
