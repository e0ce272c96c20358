"""The back end of a run: which one it has or would have, and that the one which was asked for really runs."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import Trainer, TrainingArguments
from transformers.utils import is_torch_xla_available

from ..data.text import read_text
from ..distributed.limits import check_layout
from ..errors import UsageError, check_count
from ..messages import explained
from . import launch
from .recipe import Recipe
from .values import convert

_SPLIT_PASSES = tuple(f"parallelism_config_{kind}_size" for kind in ("tp", "cp", "sp"))
_OFFLOADS = ("offload_optimizer", "offload_param")
# The variable in which a launcher hands each of its options to the processes.
_VARIABLES = {
    "num_processes": "WORLD_SIZE",
    "nproc_per_node": "LOCAL_WORLD_SIZE",
    "mixed_precision": "ACCELERATE_MIXED_PRECISION",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "fsdp_version": "FSDP_VERSION",
    **{f"use_{name}": f"ACCELERATE_USE_{name.upper()}" for name in ("deepspeed", "fsdp", "megatron_lm")},
    **{f"{name}_device": f"ACCELERATE_DEEPSPEED_{name.upper()}_DEVICE" for name in _OFFLOADS},
    **{name: name.upper() for name in _SPLIT_PASSES},
}


@dataclass(frozen=True)
class Backend:
    """A launch's processes and sharding, as its configs describe them."""

    processes: int
    machines: int
    deepspeed: dict[str, Any] | None  # its config
    fsdp_version: int | None
    megatron: bool
    ranks_per_pass: int  # above 1 under tensor, context or sequence parallelism
    bf16: bool

    @property
    def name(self) -> str:
        if self.deepspeed is not None:
            return f"zero{self._zero.get('stage', 0)}"
        return "fsdp" if self.fsdp_version else "ddp" if self.processes > 1 else "single"

    def check_layout(self) -> None:
        """Refuse a config under which the engine would keep the weights out of a plugin's reach."""
        config, devices = self.deepspeed or {}, [(self._zero.get(name) or {}).get("device") for name in _OFFLOADS]
        in_fp32 = (config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
        is_wrapped = self.name == "zero1" and self.bf16 and in_fp32 and devices[0] != "cpu"
        check_layout(
            fsdp1=self.fsdp_version == 1,
            nvme=self.name == "zero3" and "nvme" in devices,
            experts_or_muon=str((config.get("optimizer") or {}).get("type")).lower() == "muon",
            unknown_optimizer="BF16_Optimizer" if is_wrapped else None,
        )

    @property
    def _zero(self) -> dict[str, Any]:
        return (self.deepspeed or {}).get("zero_optimization") or {}


def running(given: Mapping[str, Any]) -> Backend:
    """The back end of this process. The recipe's `deepspeed` and `fsdp`, in `given`, choose one too."""
    return find_backend(
        {option: os.environ[name] for option, name in _VARIABLES.items() if os.environ.get(name)}, given
    )


def find_backend(options: Mapping[str, Any], given: Mapping[str, Any]) -> Backend:
    """The back end that these options of the launcher and settings of the recipe would start."""

    def option(key: str, kind: Any, default: Any) -> Any:
        value = options.get(key)
        return default if value is None else convert(key, str(value), kind)

    machines = check_count("num_machines", option("num_machines", int, 1))
    if str(options.get("nnodes")).isdecimal():  # it may be a range
        machines = int(options["nnodes"])
    per_machine = int(n) if (n := str(options.get("nproc_per_node"))).isdecimal() else 0
    processes = check_count("num_processes", option("num_processes", int, (per_machine or 1) * machines))
    deepspeed = fsdp_version = None
    if source := given.get("deepspeed"):
        deepspeed = _json_config("deepspeed", source)
    elif option("use_deepspeed", bool, False):
        zero = {name: {"device": option(f"{name}_device", str, "none")} for name in _OFFLOADS}
        deepspeed = {"zero_optimization": {"stage": option("zero_stage", int, 2), **zero}}
        if (file := option("deepspeed_config_file", str, "none")) != "none":
            deepspeed = _json_config("deepspeed_config_file", file)
    if deepspeed is not None and find_spec("deepspeed") is None:
        raise UsageError("DeepSpeed is asked for, and is not installed. Install `hfplugins[deepspeed]`.")
    if given.get("fsdp"):
        config = _json_config("fsdp_config", given.get("fsdp_config") or {})
        fsdp_version = convert("fsdp_config.version", str(config.get("version", config.get("fsdp_version", 2))), int)
    elif option("use_fsdp", bool, False):
        fsdp_version = option("fsdp_version", int, 1)
    if deepspeed is not None and fsdp_version:
        raise UsageError("Both DeepSpeed and FSDP are asked for, by the recipe or the launch config. Choose one.")
    return Backend(
        processes,
        max(machines, processes // per_machine if per_machine else 1),
        deepspeed,
        fsdp_version,
        megatron=option("use_megatron_lm", bool, False),
        ranks_per_pass=prod(option(name, int, 1) for name in _SPLIT_PASSES),
        bf16=bool(given.get("bf16")) or options.get("mixed_precision") == "bf16",
    )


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
        command = launch.command(recipe, {"num_processes": str(args.n_gpu)})
        raise UsageError(f"{args.n_gpu} GPUs are visible. Set CUDA_VISIBLE_DEVICES to one, or run:\n  {command}")
    if (args.deepspeed or _wants_fsdp(args)) and "LOCAL_RANK" not in os.environ:
        raise UsageError(f"DeepSpeed and FSDP need a launcher, even for one process. Run:\n  {on_all_devices(recipe)}")


def on_all_devices(recipe: Recipe) -> str:
    return launch.command(recipe, {"nproc_per_node": str(max(torch.accelerator.device_count(), 1))})


def prepare_cpu_zero3(args: TrainingArguments) -> None:
    """On CPU the model loads before DeepSpeed has counted the ranks, so it would reject the global batch size."""
    config = args.hf_deepspeed_config.config if args.deepspeed and args.use_cpu else {}
    if {"train_micro_batch_size_per_gpu", "gradient_accumulation_steps"} <= config.keys():
        config.pop("train_batch_size", None)  # it follows from these two


def check_backend(trainer: Trainer) -> None:
    """Refuse a trainer for which accelerate has left DeepSpeed or FSDP off."""
    asked = "DeepSpeed" if trainer.args.deepspeed_plugin is not None else "FSDP" if _wants_fsdp(trainer.args) else None
    if asked and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise UsageError(f"{asked} was asked for, but accelerate left it off. Check the launch config.")


def _wants_fsdp(args: TrainingArguments) -> bool:
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def _json_config(key: str, source: str | dict[str, Any]) -> dict[str, Any]:
    """A config that is given as a mapping, as JSON text or as a file."""
    with explained(f"`{key}`, {source!s:.80}, is not JSON", json.JSONDecodeError, RecursionError):
        config: Any = source
        if isinstance(source, str):
            config = json.loads(source if source.startswith("{") else read_text(Path(source)))
    if not isinstance(config, dict):
        raise UsageError(f"`{key}`, {source}, must hold a JSON object.")
    zero = config.get("zero_optimization", {})
    sections = [zero, config.get("optimizer"), config.get("data_types")]
    sections += [zero.get(name) for name in _OFFLOADS] if isinstance(zero, dict) else []
    if wrong := [section for section in sections if not isinstance(section, dict | None)]:
        raise UsageError(f"`{key}`, {source!s:.80}, has {wrong[0]!r:.40} in place of an object.")
    return config
