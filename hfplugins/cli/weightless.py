"""A recipe's model with its modules, shapes and adapter, and no weights."""

import copy
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..errors import UsageError
from .models import find_base, weight_files


def find_model(name: str, hub: Mapping[str, Any]) -> tuple[PeftConfig | None, PreTrainedConfig]:
    """As `find_base`, and a folder must have files of weights."""
    adapter, config = find_base(name, hub)
    for folder in map(Path, (name, config.name_or_path)):
        if folder.is_dir() and not weight_files(folder):
            raise UsageError(f"Cannot load the model `{name}`: {folder} has a config, and no file of weights.")
    return adapter, config


def weightless(config: PreTrainedConfig, adapter: PeftConfig | None, trust_remote_code: bool) -> Any:
    config, known = copy.deepcopy(config), getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = (
            known(config) if known else AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
        )
        model._apply = lambda *args, **kwargs: model  # the trainer would copy what is not there to its device
        if adapter is not None:
            model = get_peft_model(model, adapter)
    return model
