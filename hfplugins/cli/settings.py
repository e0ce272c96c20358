"""Checking a recipe's keys against the dataclasses of its trainer, and filling those in."""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, get_type_hints

from ..errors import UsageError
from ..messages import explained, suggest
from . import launch
from .recipe import Recipe
from .values import check_known, convert
from .yaml_text import Bare

_OWN_KEYS = ("trainer", "plugins", "env", "dataset_encoding")
# The libraries take more here than their annotations admit.
_WIDER_TYPES = {
    "fsdp": bool | str | list[str] | None,
    "resume_from_checkpoint": bool | str | None,
    "debug": str | list[str] | None,
}
# Keys of earlier releases of transformers and TRL, and what to write now. A likeness of spelling would mislead.
_REPLACED = {
    "torch_dtype": "dtype",
    "warmup_ratio": "warmup_steps",  # which takes a share too
    "evaluation_strategy": "eval_strategy",
    "max_seq_length": "max_length",
    "max_prompt_length": "max_length",
    "max_completion_length": "max_length",
    "dataset_config_name": "dataset_config",
    "dataset_mixer": "datasets",
    "dataset_mixture": "datasets",
    "group_by_length": "train_sampling_strategy: group_by_length",
    "no_cuda": "use_cpu",
    "use_liger": "use_liger_kernel",
    "use_liger_loss": "use_liger_kernel",
    "use_flash_attention_2": "attn_implementation: flash_attention_2",
    "adafactor": "optim: adafactor",
    "rpo_alpha": "loss_type: [sigmoid, sft]",
    "include_tokens_per_second": "include_num_input_tokens_seen",
    "include_inputs_for_metrics": "include_for_metrics: [inputs]",
    "push_to_hub_model_id": "hub_model_id",
    "push_to_hub_organization": "hub_model_id",
    "push_to_hub_token": "hub_token",
    "logging_dir": "env: {TENSORBOARD_LOGGING_DIR: FOLDER}",
    "gradient_checkpointing_use_reentrant": "activation_checkpointing_kwargs: {use_reentrant: false}",
}
_REMOVED = {
    "overwrite_output_dir": "A run resumes in its `output_dir`; to start over, delete that folder or name another.",
    "save_safetensors": "Weights are always saved as safetensors.",
}


def read_settings(recipe: Recipe, classes: Sequence[type]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values given to fields of `classes`, each of its field's type, and apart from them the launcher's keys."""
    hints = _hints(classes)
    flags = dict(_expand_negation(key, value, hints) for key, value in recipe.setting_flags.items())
    given = recipe.settings | flags
    others = {key: value for key, value in given.items() if key not in hints}
    for key in others:
        if key not in launch.launcher_keys():
            what = f"Unknown flag `--{key}`" if key in flags else f"{recipe.path}: unknown key `{key}`"
            raise UsageError(f"{what} for the `{recipe.trainer}` trainer.{_advice(key, hints)}")
    return {key: convert(key, value, hints[key]) for key, value in given.items() if key in hints}, others


def require(recipe: Recipe, values: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if not values.get(key):
            raise UsageError(f"{recipe.path} has no `{key}`, which the `{recipe.trainer}` trainer needs.")


def fill(cls: type, values: Mapping[str, Any]) -> Any:
    """An instance of the dataclass, from those of `values` that are its fields."""
    given = [field for field in _fields(cls) if field.name in values]
    with explained("Invalid settings", ValueError, TypeError, OSError, ImportError):
        instance = cls(**{field.name: copy.deepcopy(values[field.name]) for field in given})
    for field in given:  # only now, when the class has renamed its deprecated choices
        if "choices" in field.metadata and (value := getattr(instance, field.name)) is not None:
            check_known(field.name, value, field.metadata["choices"])
    return instance


def defaults(classes: Sequence[type]) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for cls in classes
        for field in _fields(cls)
    }


def _advice(key: str, known: Collection[str]) -> str:
    known = [*known, *_OWN_KEYS, "num_processes", "accelerate_config"]
    if (new := _REPLACED.get(key, "")).partition(":")[0] in known:
        return f" It was replaced: write `{new}`."
    return f" It is gone: remove it. {_REMOVED[key]}" if key in _REMOVED else suggest(key, known)


def _fields(cls: Any) -> Iterator[dataclasses.Field]:
    return (field for field in dataclasses.fields(cls) if field.init)


def _hints(classes: Sequence[type]) -> dict[str, Any]:
    hints: dict[str, Any] = {}
    for cls in classes:
        declared = get_type_hints(cls)
        hints |= {field.name: _WIDER_TYPES.get(field.name, declared[field.name]) for field in _fields(cls)}
    return hints


def _expand_negation(key: str, value: Any, hints: Mapping[str, Any]) -> tuple[str, Any]:
    """`--no_x` is `--x false`, as in TRL."""
    positive = key.removeprefix("no_")
    if key not in hints and value is True and hints.get(positive) in (bool, bool | None):
        return positive, Bare("false")
    return key, value
