"""Tiny random models with the architecture, module names, tokenizer and adapter of a user's."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoProcessor, PreTrainedConfig

from ..errors import UsageError
from ..lm.loading import find_adapter, load_config, load_tokenizer
from .input_files import weight_files

_WIDTH = 16
_WIDTHS = re.compile(
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|lora_rank)(_mlp)?|d_ff|n_inner|hidden_dim|hidden_size_per_layer_input"
)
_HEADS = re.compile(r"(num|n)_(attention_|key_value_|kv_)?heads?|(en|de)coder_attention_heads")
_MOST_WEIGHTS = 300_000_000


class TinyModels:
    """Saves them under `folder`, so that a trainer loads one as it would the original."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[tuple[str, str], str] = {}  # by name and revision

    def path(self, name: str, hub: Mapping[str, Any]) -> str:
        """The folder of the tiny version of the model or adapter `name`."""
        key = name, hub["revision"] or "main"
        if key not in self._paths:
            self._paths[key] = str(self._folder / f"model-{len(self._paths)}-tiny")
            self._save(name, hub, self._paths[key])
        return self._paths[key]

    def with_original_names(self, message: str) -> str:
        for (name, _), path in self._paths.items():
            message = message.replace(path, name)
        return message

    def _save(self, name: str, hub: Mapping[str, Any], path: str) -> None:
        adapter, config = find_adapter(name, **hub), load_config(name, **hub)
        if Path(name).is_dir() and not weight_files(Path(name)):
            raise UsageError(f"Cannot load the model `{name}`: it has a config, and no file of weights.")
        config = narrowed(config)
        with suppress(UsageError):  # a reference or an adapter need not have one
            (tokenizer := load_tokenizer([name], **hub)).save_pretrained(path)
            if hasattr(config, "vision_config"):
                AutoProcessor.from_pretrained(name, **hub).save_pretrained(path)
            if adapter is not None:  # which may have added tokens
                text = config.get_text_config()
                text.vocab_size = max(text.vocab_size, len(tokenizer))
        model = _random_model(config, hub["trust_remote_code"])
        if adapter is not None:
            model.name_or_path = self.path(adapter.base_model_name_or_path, {**hub, "revision": adapter.revision})
            adapter.base_model_name_or_path, adapter.revision = model.name_or_path, None
            model = get_peft_model(model, adapter)
        model.save_pretrained(path)


def narrowed(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy with one attention head and narrow layers. It keeps the depth, the vocabulary and the positions."""
    config = copy.deepcopy(config)
    fields = vars(config)
    fields.pop("quantization_config", None)
    heads = getattr(config, "num_attention_heads", 0)
    if (hidden := getattr(config, "hidden_size", None)) and isinstance(heads, int):
        # A head keeps its size, to which rotary embeddings are tied.
        config.hidden_size = hidden // heads if heads and not fields.get("head_dim") else _WIDTH
    if "mamba_d_head" in fields:
        fields.update(mamba_n_heads=1, mamba_n_groups=1, mamba_d_head=config.mamba_expand * config.hidden_size)
    for key, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            fields[key] = narrowed(value)
        elif isinstance(value, int) and _WIDTHS.fullmatch(key):
            fields[key] = min(value, _WIDTH)
        elif isinstance(value, int) and _HEADS.fullmatch(key):
            fields[key] = 1
    config.validate()
    return config


def _random_model(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    def create() -> Any:
        if known := getattr(transformers, (config.architectures or [""])[0], None):
            return known(config)
        return AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)

    with torch.device("meta"):
        if (weights := create().num_parameters()) > _MOST_WEIGHTS:
            raise MemoryError(f"a narrow `{config.model_type}` model still has {weights:,} weights")
    return create()
