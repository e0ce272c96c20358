"""Which policy the KL penalty is measured against."""

import re
import warnings
from typing import Any

import torch
from torch import nn

from ..distributed.engine import Engine
from ..distributed.parameters import frozen_copy, gathered
from ..distributed.reference import AdapterOff, Reference, Snapshot
from ..errors import UsageError, check_count
from ..lm.adapters import rewrites_base, rewrites_weights
from .config import PPOConfig
from .models import ModelWithValueHead

_LAYER = r"\.(h|layers|block)\.{layer}\."
_REWRITTEN = (
    "The adapter has changed the weights under it, so switching it off does not give the base. The reference is the "
    "model as it starts, which is the base if the adapter is new. For a trained one, pass the base as `ref_model`."
)


def create_reference_model(model: nn.Module, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """A frozen copy of `model`.

    With `num_shared_layers`, all that comes before that layer is frozen in `model` too. `pattern` is a part of the
    layers' parameter names, such as `"transformer.h.{layer}"`, for when they are not found without it.
    """
    if num_shared_layers is not None:
        layer = check_count("num_shared_layers", num_shared_layers, least=0)
        marker = re.escape(pattern.format(layer=layer)) if pattern else _LAYER.format(layer=layer)
        parameters = list(model.named_parameters())
        first = next((i for i, (name, _) in enumerate(parameters) if re.search(marker, name)), None)
        if first is None:
            raise UsageError(
                f"`num_shared_layers` is {layer}, but {type(model).__name__} has no layer of that number, counted "
                "from 0. Share fewer, or give `create_reference_model` a `pattern` such as 'blocks.{layer}'."
            )
        for _, parameter in parameters[:first]:
            parameter.requires_grad_(False)
    return frozen_copy(model)


def second_model(model: ModelWithValueHead, given: Any, num_shared_layers: int | None) -> Any:
    """The reference as a model of its own, or None where the policy's adapter makes one unnecessary."""
    if num_shared_layers is not None and (given is not None or model.is_peft_model):
        warnings.warn("`num_shared_layers` is ignored beside a `ref_model` or an adapter.", stacklevel=3)
    if given is None:
        return None if model.is_peft_model else create_reference_model(model, num_shared_layers)
    if not isinstance(given, ModelWithValueHead) or given.is_encoder_decoder != model.is_encoder_decoder:
        raise UsageError(f"`ref_model` must be None or an {type(model).__name__}; got {type(given).__name__}.")
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in given.parameters()):
        raise UsageError(
            "`ref_model` shares weights with `model`, so it would train along and the KL would stay 0. "
            "Pass None, or `create_reference_model(model)`."
        )
    if len({each.config.get_text_config(decoder=True).vocab_size for each in (model, given)}) > 1:
        raise UsageError("`model` and `ref_model` have vocabularies of different sizes. Resize both or neither.")
    return given


def prepare_reference(engine: Engine, policy: ModelWithValueHead, second: Any, config: PPOConfig) -> Reference:
    """By default the policy as it starts. The adapter is switched off only where that gives the model asked for."""
    if second is not None:
        return Reference(engine.prepare_frozen(second), second)
    peft_model, wants_base = policy.pretrained_model, config.reference == "base"
    adapter = re.compile(rf"^v_head\.|\.{re.escape(peft_model.active_adapter)}\b")
    outside = next((name for name in engine.layout.parameters if not adapter.search(name)), None)
    is_new = _is_new_lora(policy)
    if wants_base and any(map(rewrites_weights, peft_model.peft_config.values())):
        warnings.warn(_REWRITTEN, stacklevel=3)
    elif wants_base and outside and _has_nonzero_lora(policy):
        raise UsageError(
            f"{outside} trains and is no part of the adapter, so the model with its adapter off would not stay as "
            'it is. Set `reference="initial"`, or pass a `ref_model`.'
        )
    if outside or rewrites_base(peft_model) or not (wants_base or (config.reference is None and is_new)):
        return Snapshot(engine.model, policy, engine.layout)
    return AdapterOff(engine.model, policy, peft_model)


def _is_new_lora(policy: ModelWithValueHead) -> bool:
    """Whether the adapter is known to change nothing yet. Other kinds are not looked into."""
    is_lora = all(config.peft_type == "LORA" for config in policy.pretrained_model.peft_config.values())
    return is_lora and not _has_nonzero_lora(policy)


def _has_nonzero_lora(policy: ModelWithValueHead) -> bool:
    """LoRA starts with B at zero, or A for an embedding."""
    factors = [p for name, p in policy.named_parameters() if ".lora_B." in name or ".lora_embedding_A." in name]
    with gathered(factors):
        return any(torch.any(factor) for factor in factors)
