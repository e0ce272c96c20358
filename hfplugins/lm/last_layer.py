"""A causal model's last layer, run only at the positions whose outputs are read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ..isolation import Patches
from .adapters import is_plain_lora
from .batching import is_packable

# The modules of a layer whose output for a token no other token reads, under the names of each family.
_UNSHARED = ("self_attn.q_proj", "self_attn.o_proj", "attn.c_proj", "attention.dense", "mlp")


@contextmanager
def last_layer_at(model: Any, slots: Tensor) -> Iterator[None]:
    """For one pass, whose last states and logits are right only at `slots`: distinct indices into the flattened tokens.

    The other tokens still give the last layer their keys and values. Where the shortcut is not known to be exact, the
    whole layer runs.
    """

    def at_slots(forward: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        index = slots.to(states.device)
        kept = forward(states.flatten(0, 1).index_select(0, index)[None])[0]
        spread = kept.new_zeros(states.shape[:2].numel(), kept.size(1)).index_copy_(0, index, kept)
        return spread.unflatten(0, states.shape[:2])

    with Patches() as patches:
        if len(slots) and (layer := _last_layer(model)):  # a mixture of experts needs a token
            for name, module in layer.named_modules():
                if name in _UNSHARED:
                    patches.wrap(module, "forward", at_slots)
        yield


def _last_layer(model: Any) -> GradientCheckpointingLayer | None:
    """None for an adapter that may depend on positions, and for a layer that backward would run again in full."""
    if not is_packable(model) or not all(map(is_plain_lora, getattr(model, "peft_config", {}).values())):
        return None
    layer = (model.base_model.h if model.config.model_type == "gpt2" else model.base_model.layers)[-1]
    if not isinstance(layer, GradientCheckpointingLayer):  # another library has wrapped it
        return None
    return None if layer.gradient_checkpointing and torch.is_grad_enabled() else layer
