"""A recipe's keys for its model: the options to load it with, and their agreement with a saved adapter."""

from collections.abc import Mapping
from typing import Any

from peft import LoraConfig, PeftConfig
from trl import ModelConfig, get_quantization_config

from ..errors import UsageError
from ..lm.loading import find_adapter, load_config

# A recipe's key for each field of `LoraConfig` that is fixed once an adapter exists.
_ADAPTER_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def loading_options(model: ModelConfig, hub: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    options = {"dtype": model.dtype, "attn_implementation": model.attn_implementation, **hub}
    return options | ({"quantization_config": config} if (config := get_quantization_config(model)) else {})


def adapter_to_train(model: ModelConfig, given: Mapping[str, Any], hub: Mapping[str, Any]) -> PeftConfig | None:
    """The config of the recipe's model if that is an adapter. Keys that describe another one are refused."""
    name = model.model_name_or_path
    load_config(name, **hub)  # which says why a name is no model
    if (adapter := find_adapter(name, **hub)) is None:
        return None
    merge = "merge it into its base model first (PEFT's `merge_and_unload`)"
    if given.get("use_peft") is False:
        raise UsageError(
            f"`use_peft` is false, but {name} is an adapter. To go on training it, remove `use_peft`. "
            f"For full fine-tuning, {merge}."
        )
    if not isinstance(adapter, LoraConfig):
        raise UsageError(f"{name} is a {type(adapter).__name__} adapter, and only LoRA can go on training.")
    for key in _ADAPTER_KEYS.keys() & given.keys():
        wanted, saved = getattr(model, key), getattr(adapter, _ADAPTER_KEYS[key])
        if isinstance(saved, set | list):
            if wanted is None or wanted == "all-linear":
                continue  # PEFT saved the names that these stood for, which takes the model to tell
            wanted, saved = sorted(wanted) if isinstance(wanted, list) else wanted, sorted(saved)
        if wanted != saved:
            raise UsageError(
                f"`{key}` is {wanted}, but the adapter in {name}, which would go on training, has {saved}. "
                f"Remove `{key}`, or to start a new adapter, {merge}."
            )
    if "lora_dropout" in given:
        adapter.lora_dropout = model.lora_dropout
    return adapter
