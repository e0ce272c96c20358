"""Whether the name of a model in memory still stands for its weights, which merging or training may have changed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import cached_file

from ..distributed.parameters import read_whole

_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def without_adapter(name: str, model: Any) -> str | None:
    """The name that a weight has in the plain model. None for one of an adapter's."""
    if any(adapter in name.split(".") for adapter in getattr(model, "peft_config", None) or ()):
        return None
    return name.replace(".base_layer", "").replace(".original_module", "").replace(".token_adapter", "")


def equals_its_files(model: Any) -> bool:
    """Every rank must call it. Quantised weights, and those that loading renames or fuses, are not compared."""
    own = {
        plain: parameter
        for name, parameter in model.named_parameters()
        if (plain := without_adapter(name, model)) and type(parameter) is nn.Parameter and parameter.is_floating_point()
    }
    equal = []
    # Beside quantised weights, PEFT casts the others up from the dtype that they were loaded in.
    rounded = (torch.bfloat16, torch.float16) if getattr(model, "is_quantized", False) else ()
    try:
        for key, saved in _tensors(model.name_or_path):
            parameter = own.get(key, own.get(f"{model.base_model_prefix}.{key}"))
            if parameter is not None and not parameter.is_meta:
                whole = read_whole(parameter).cpu()
                equal.append(any(whole.equal(saved.to(dtype).to(whole.dtype)) for dtype in (whole.dtype, *rounded)))
    except (OSError, ValueError, SafetensorError):
        return False
    return all(equal)


def _tensors(name: str) -> Iterator[tuple[str, Tensor]]:
    def find(file: str) -> str | None:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(name, file, local_files_only=True, **lenient)

    if (first := next(filter(None, map(find, _FILES)), None)) is None:
        raise FileNotFoundError(name)
    paths = [first]
    if first.endswith(".json"):
        shards = set(json.loads(Path(first).read_bytes())["weight_map"].values())
        paths = [str(Path(first).with_name(shard)) for shard in sorted(shards)]
    for path in paths:
        if path.endswith(".bin"):
            yield from torch.load(path, map_location="cpu", weights_only=True).items()
        else:
            with safe_open(path, framework="pt") as file:
                yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118
