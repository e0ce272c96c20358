"""Which policy the KL penalty is measured against."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..core.engine import Engine
from ..core.errors import UsageError, check_count
from ..core.reference import AdapterOff, Reference, Snapshot
from ..core.shards.parameters import frozen_copy, gathered
from .config import PPOConfig
from .models import ModelWithValueHead

_LAYER = r"\.(h|layers|block)\.{layer}\."
_ROUNDING = 0.1  # in a log-probability, with room for bf16
_NONZERO_ADAPTER = (
    "The starting adapter is not zero, but the reference is the model with its adapter off, so the KL penalty "
    'works against what the adapter has learnt. Set `reference="initial"` to use the starting adapter, or '
    '`reference="base"` if this is what you want.'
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
    if second is not None:
        return Reference(engine.prepare_frozen(second), second)
    adapter = re.compile(rf"^v_head\.|\.{re.escape(policy.pretrained_model.active_adapter)}\b")
    outside = next((name for name in engine.layout.parameters if not adapter.search(name)), None)
    if outside and config.reference != "initial" and not _adapter_is_zero(policy):
        raise UsageError(
            f"{outside} trains and is no part of the adapter, so the model with its adapter off would not stay as "
            'it is. Set `reference="initial"`, or pass a `ref_model`.'
        )
    if outside or config.reference == "initial":
        return Snapshot(engine.model, policy, engine.layout)
    if config.reference is None and not _adapter_is_zero(policy):
        warnings.warn(_NONZERO_ADAPTER, stacklevel=3)
    return AdapterOff(engine.model, policy, policy.pretrained_model)


def warn_of_other_adapters(policy: ModelWithValueHead, config: PPOConfig, first_log_ratio: Tensor) -> None:
    """Whether any adapter but a plain LoRA starts as no change shows only in the first step's samples."""
    if config.reference is None and _adapter_is_zero(policy) and first_log_ratio.abs().max() > _ROUNDING:
        warnings.warn(_NONZERO_ADAPTER, stacklevel=4)


def _adapter_is_zero(policy: ModelWithValueHead) -> bool:
    """Whether LoRA's B matrices, or A for an embedding, are still zero. Other adapters are not looked into."""
    factors = [p for name, p in policy.named_parameters() if ".lora_B." in name or ".lora_embedding_A." in name]
    with gathered(factors):
        return not any(torch.any(factor) for factor in factors)
