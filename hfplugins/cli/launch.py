"""The launcher's side of a run: its keys in a recipe, and that the back end which was asked for really runs."""

import os
import shlex
from argparse import Action, ArgumentParser
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import yaml
from accelerate.utils import parse_flag_from_env
from transformers import Trainer, TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.utils import is_torch_xla_available

from ..core.errors import UsageError
from .messages import explained, listed
from .recipe import Recipe
from .values import convert

# Launcher keys that a process can check: the variable that shows each, and its value without a launcher.
_COUNTS = {
    "num_processes": ("WORLD_SIZE", "1"),
    "nproc_per_node": ("LOCAL_WORLD_SIZE", "1"),
    "zero_stage": ("ACCELERATE_DEEPSPEED_ZERO_STAGE", "0"),
}


def launcher_keys() -> set[str]:
    """The keys that TRL's command hands on to `accelerate launch` or `torchrun`."""
    return {*_accelerate_options(), *_torchrun_options(), "accelerate_config"}


def honour_keys(recipe: Recipe, keys: Mapping[str, Any]) -> None:
    """Go on if this process was launched as `keys` ask. If not, answer with the command that does so."""
    unmet = [f"`{key}: {value}`" for key, value in keys.items() if not _is_met(key, value)]
    if unmet:
        raise UsageError(f"Only a launcher can apply {', '.join(unmet)}. Run:\n  {_command(recipe, keys)}")


def has_accelerator() -> bool:
    return torch.accelerator.is_available() or is_torch_xla_available()


def check_processes(recipe: Recipe, args: TrainingArguments) -> None:
    """Refuse, before a model loads, what the libraries would quietly turn into something else."""
    started = int(os.environ.get("WORLD_SIZE", "1"))
    if args.world_size != started:
        raise UsageError(
            f"{started} processes were started, but each would train alone. Without a GPU, set `use_cpu: true`."
        )
    if _wants_fsdp(args) and args.device.type == "cpu":
        raise UsageError("FSDP needs GPUs: on CPU it would silently become DDP. Use DeepSpeed ZeRO-3 there.")
    if args.deepspeed_plugin is not None and parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise UsageError("ACCELERATE_USE_CPU turns DeepSpeed off. Unset it; the recipe's `use_cpu` is enough.")
    if args.n_gpu > 1:
        command = _command(recipe, {"num_processes": str(args.n_gpu)})
        raise UsageError(f"{args.n_gpu} GPUs are visible. Set CUDA_VISIBLE_DEVICES to one, or run:\n  {command}")
    if (args.deepspeed or _wants_fsdp(args)) and "LOCAL_RANK" not in os.environ:
        command = _command(recipe, {"nproc_per_node": str(max(torch.accelerator.device_count(), 1))})
        raise UsageError(f"DeepSpeed and FSDP need a launcher, even for one process. Run:\n  {command}")


def check_loggers(names: list[str]) -> None:
    installed = {*get_available_reporting_integrations(), "azure_ml", "flyte"}  # which that list may leave out
    if absent := [name for name in names if name not in installed]:
        raise UsageError(f"`report_to` names {listed(absent)}, which is not an installed logger. Install or remove it.")


def prepare_cpu_zero3(args: TrainingArguments) -> None:
    """On CPU the model loads before DeepSpeed has counted the ranks, so it would reject the global batch size."""
    config = args.hf_deepspeed_config.config if args.deepspeed and args.use_cpu else {}
    if {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps"} <= config.keys():
        config.pop("train_batch_size", None)  # it follows from these two


def check_backend(trainer: Trainer) -> None:
    """Only the built trainer shows what accelerate made of the request."""
    asked = backend_name(trainer.args)
    if asked not in ("single", "ddp") and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise UsageError(f"`{asked}` was asked for, but accelerate left it off. Check the launch config.")


def backend_name(args: TrainingArguments) -> str:
    if args.deepspeed_plugin is not None:
        return f"zero{args.deepspeed_plugin.zero_stage}"
    return "fsdp" if _wants_fsdp(args) else "ddp" if args.world_size > 1 else "single"


def _wants_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def _is_met(key: str, value: Any) -> bool:
    if key in _COUNTS and str(value).isdecimal():
        return value == os.environ.get(*_COUNTS[key])
    if key in ("use_deepspeed", "use_fsdp"):
        return convert(key, value, bool) == parse_flag_from_env(f"ACCELERATE_{key.upper()}")
    # `accelerate launch` always sets the precision, and sets no rank for a single process.
    launched = "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
    if launched and key in ("accelerate_config", "config_file"):
        return all(_is_met(*implied) for implied in _backend_keys(_config_file(convert(key, value, str))).items())
    return launched


def _backend_keys(config_file: str) -> dict[str, str]:
    from accelerate.commands.config.config_args import load_config_from_file

    with explained(f"{config_file} is not a launch config", ValueError, TypeError, AttributeError, yaml.YAMLError):
        config = load_config_from_file(config_file)
    keys = {f"use_{name}": str(config.distributed_type == name.upper()) for name in ("deepspeed", "fsdp")}
    stage = config.deepspeed_config.get("zero_stage")
    return keys if stage is None else keys | {"zero_stage": str(stage)}


def _command(recipe: Recipe, keys: Mapping[str, Any]) -> str:
    keys = dict(keys)
    if "accelerate_config" in keys:
        keys["config_file"] = _config_file(convert("accelerate_config", keys.pop("accelerate_config"), str))
    if keys.keys() <= _torchrun_options().keys():
        words, options = ["torchrun"], _torchrun_options()
    else:
        words, options = ["accelerate", "launch"], _accelerate_options()
        if "nproc_per_node" in keys:
            keys.setdefault("num_processes", keys.pop("nproc_per_node"))
        chosen = keys.keys() & {"config_file", "multi_gpu", "use_deepspeed", "use_fsdp"}
        if not chosen and convert("num_processes", keys.get("num_processes", "1"), int) > 1:
            words.append("--multi_gpu")  # without it, a machine with under two GPUs gets one process
    for key, value in keys.items():
        if key not in options or options[key].nargs != 0:
            words += [f"--{key}", convert(key, value, str)]
        elif convert(key, value, bool):
            words.append(f"--{key}")
    return shlex.join([*words, "-m", "hfplugins", "run", str(recipe.path), *recipe.flags])


def _config_file(name: str) -> str:
    """TRL takes a file, or the name of a config that it ships."""
    shipped = resources.files("trl") / "accelerate_configs" / f"{name}.yaml"
    if not Path(name).is_file() and not shipped.is_file():
        raise UsageError(f"The launch config `{name}` is neither a file nor one that TRL ships.")
    return name if Path(name).is_file() else str(shipped)


@cache
def _accelerate_options() -> dict[str, Action]:
    from accelerate.commands.launch import launch_command_parser

    return _options(launch_command_parser())


@cache
def _torchrun_options() -> dict[str, Action]:
    from torch.distributed.run import get_args_parser

    return _options(get_args_parser())


def _options(parser: ArgumentParser) -> dict[str, Action]:
    return {action.dest: action for action in parser._actions if action.option_strings and action.dest != "help"}
