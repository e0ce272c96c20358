"""Adding a PEFT adapter, and what it does to the model under it: whether switching it off gives that model back."""

from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn

from .activations import attention_projections

# PEFT keeps adding methods and initialisations, so the harmless ones are listed, and any other counts as rewriting.
_HARMLESS_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_HARMLESS_METHODS = (
    "ADALORA ADAPTION_PROMPT BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LILY LN_TUNING LOHA "
    "LOKR LORA MISS OFT OSF PACA PEANUT POLY PSOFT PVERA RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS "
    "UNILORA VBLORA VERA WAVEFT"
)
# These move a part of each weight into the adapter, so the sum of the two is the original weight.
_SPLITTING_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")


def add_adapter(model: Any, config: PeftConfig, **options: Any) -> Any:
    """`get_peft_model`, also for a LoRA that names no modules on a model for which PEFT has no default."""
    if isinstance(config, LoraConfig) and not (config.target_modules or config.target_parameters):
        # Even PEFT's own default is named here, since it overlooks that for a mixture of experts.
        default = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model.config.model_type)
        names = attention_projections(model)
        usual = [name for name in names if name.endswith((".q_proj", ".v_proj", ".qkv_proj"))]
        config = replace(config, target_modules=default or usual or names or "all-linear")
    return get_peft_model(model, config, **options)


def merged_if_exact(model: Any) -> Any:
    """For inference, a LoRA adapter merged into fp32 weights. In half precision that would round small updates away."""
    if not is_plain_lora(config := model.active_peft_config):
        return model
    layers = [layer.get_base_layer() for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    is_exact = all(type(each) is nn.Linear and each.weight.dtype == torch.float32 for each in layers)
    # A head may be tied to the embeddings, and a replicated layer shares its weights. Those would change too.
    shares = isinstance(model.get_output_embeddings(), BaseTunerLayer) or config.layer_replication
    has_more = config.modules_to_save or config.trainable_token_indices or config.lora_bias
    return model.merge_and_unload() if is_exact and not (shares or has_more) else model


def is_plain_lora(config: PeftConfig) -> bool:
    """Whether the adapter is all in its layers. Others may act in PEFT's own `forward`, as a soft prompt does."""
    return type(config) is LoraConfig and not config.alora_invocation_tokens


def rewrites_base(model_or_config: Any) -> bool:
    """Whether the model with its adapter off may differ from the model that the adapter was added to.

    That is so after an initialisation such as PiSSA or LoftQ, and where the adapter trains the base's biases. Takes a
    `PeftConfig`, or a model, of which every adapter counts. A model without one gives False.
    """
    if isinstance(model_or_config, PeftConfig):
        configs = [model_or_config]
    else:
        configs = list((getattr(model_or_config, "peft_config", None) or {}).values())
    return any(rewrites_weights(config) or getattr(config, "bias", "none") != "none" for config in configs)


def rewrites_weights(config: PeftConfig) -> bool:
    """Whether adding the adapter changes the weights under it."""
    return _init_of(config) not in _HARMLESS_INITS or _changes_model(config)


def loses_base(config: PeftConfig) -> bool:
    """Whether a new adapter gives the original model neither on nor off. LoftQ, for one, quantises it."""
    return not _init_of(config).startswith((*_HARMLESS_INITS, *_SPLITTING_INITS)) or _changes_model(config)


def _init_of(config: PeftConfig) -> str:
    return str(getattr(config, "init_lora_weights", True)).lower()


def _changes_model(config: PeftConfig) -> bool:
    known = (
        config.is_prompt_learning or getattr(config.peft_type, "value", config.peft_type) in _HARMLESS_METHODS.split()
    )
    return not known or any(getattr(config, name, None) for name in ("kasa_config", "layer_replication"))
