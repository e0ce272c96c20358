"""A recipe's keys for the launcher, and the command that applies them."""

import os
import shlex
from argparse import Action, ArgumentParser
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from accelerate.utils import parse_flag_from_env

from ..errors import UsageError
from ..messages import explained
from .privacy import shown_flags
from .recipe import Recipe
from .values import check_known, convert
from .yaml_text import read_yaml

# Launcher keys that a process can check: the variable that shows each, and its value without a launcher.
_COUNTS = {
    "num_processes": ("WORLD_SIZE", "1"),
    "nproc_per_node": ("LOCAL_WORLD_SIZE", "1"),
    "zero_stage": ("ACCELERATE_DEEPSPEED_ZERO_STAGE", "0"),
}
_CONFIG_KEYS = {"accelerate_config", "config_file"}


def launcher_keys() -> set[str]:
    """The keys that TRL's command hands on to `accelerate launch` or `torchrun`."""
    return {*_accelerate_options(), *_torchrun_options(), "accelerate_config"}


def honour_keys(recipe: Recipe, keys: Mapping[str, Any]) -> None:
    """Refuse a process that was not launched as `keys` ask, with the command that would do so."""
    unmet = [f"`{key}: {value}`" for key, value in keys.items() if not _is_met(key, value)]
    if unmet:
        raise UsageError(f"Only a launcher can apply {', '.join(unmet)}. Run:\n  {command(recipe, keys)}")


def launch_options(keys: Mapping[str, Any]) -> dict[str, Any]:
    """What the launcher would make of `keys`: the options of the config that they name, under their own."""
    options: dict[str, Any] = {}
    for key in _CONFIG_KEYS & keys.keys():
        options |= _read_config(_config_file(convert(key, keys[key], str)))
    return options | {key: value for key, value in keys.items() if key not in _CONFIG_KEYS}


def is_launched() -> bool:
    """`accelerate launch` always sets the precision, and sets no rank for a single process."""
    return "LOCAL_RANK" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ


def _is_met(key: str, value: Any) -> bool:
    if key in _COUNTS and str(value).isdecimal():
        return value == os.environ.get(*_COUNTS[key])
    if key in ("use_deepspeed", "use_fsdp"):
        return convert(key, value, bool) == parse_flag_from_env(f"ACCELERATE_{key.upper()}")
    if is_launched() and key in _CONFIG_KEYS:
        options = launch_options({key: value})
        return all(_is_met(k, str(options[k])) for k in ("use_deepspeed", "use_fsdp", "zero_stage") if k in options)
    return is_launched()


def _read_config(path: str) -> dict[str, Any]:
    from accelerate.commands.config.config_args import load_config_from_file

    read_yaml(Path(path))  # for its limits and its line numbers
    with explained(f"{path} is not a launch config", ValueError, TypeError, AttributeError, yaml.YAMLError):
        config = load_config_from_file(path)
        options = {f"use_{n}": config.distributed_type == n.upper() for n in ("deepspeed", "fsdp", "megatron_lm")}
        options |= {"num_processes": config.num_processes, "num_machines": config.num_machines}
        options |= {"mixed_precision": config.mixed_precision}
        options |= config.deepspeed_config | config.fsdp_config | config.parallelism_config
    return {key: value for key, value in options.items() if value is not None}


def command(recipe: Recipe, keys: Mapping[str, Any]) -> str:
    """The shell command that launches the recipe with these launcher keys."""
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
            words += [f"--{key}", text := convert(key, value, str)]
            if key in options and (choices := options[key].choices):
                check_known(key, text, list(map(str, choices)))
        elif convert(key, value, bool):
            words.append(f"--{key}")
    flags = shown_flags(recipe, launcher_keys() - {"env"})  # which is the recipe's own
    return shlex.join([*words, "-m", "hfplugins", "run", str(recipe.path), *flags])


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
