"""Invented rows on disk, so that another run from the same model does not sample them again.

A user's prompts never come here.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import nn
from xxhash import xxh3_128

from ...distributed import ranks
from ...distributed.parameters import full_tensor
from ...lm.replay import ReplayRow, from_table, to_table

FORMAT_VERSION = 1  # it is in the key, so raise it also when the rows are invented in another way
_HASHED_VALUES = 4096  # of each weight. All of them count in its sum.
_NOT_THE_MODELS = ("_name_or_path", "transformers_version", "use_cache", "architectures", "dtype", "torch_dtype")


class RowCache:
    """Batches of rows by their number. Only the first rank touches the disk, and every rank must call."""

    def __init__(self, model: nn.Module, config: Any, settings: list[object]) -> None:
        fields = {key: value for key, value in config.to_dict().items() if key not in _NOT_THE_MODELS}
        key = xxh3_128(json.dumps([FORMAT_VERSION, fields, settings], sort_keys=True, default=str).encode())
        _hash_weights(key, model)
        self.folder = Path(constants.HF_ASSETS_CACHE, "hfplugins", "retain", key.hexdigest())

    def read(self, batch: int) -> list[ReplayRow] | None:
        """None if the batch is not there, or is damaged."""
        rows = None
        with suppress(OSError, SafetensorError):
            for path in self.folder.glob(f"{batch}-*.safetensors") if ranks.rank() == 0 else ():
                if path == self._path(batch, content := path.read_bytes()):
                    rows = from_table(load(content))
        return ranks.broadcast(rows)

    def write(self, batch: int, rows: list[ReplayRow]) -> None:
        if ranks.rank() == 0:
            content = save(to_table(rows), metadata={"format_version": str(FORMAT_VERSION)})
            with suppress(OSError):  # a full or read-only disk only costs the next run its time
                self.folder.mkdir(parents=True, exist_ok=True)
                (partial := self.folder / f"{os.getpid()}.partial").write_bytes(content)
                partial.replace(self._path(batch, content))

    def _path(self, batch: int, content: bytes) -> Path:
        return self.folder / f"{batch}-{xxh3_128(content).hexdigest()[:16]}.safetensors"


def _hash_weights(key: xxh3_128, model: nn.Module) -> None:
    """Without their names or sharding, and without a new LoRA adapter, which is random and changes nothing."""
    weights = dict(model.named_parameters())
    is_idle = not any(bool(full_tensor(each).any()) for name, each in weights.items() if "lora_B" in name)
    for name, parameter in weights.items():
        if not (is_idle and ".lora_" in name and "embedding" not in name) and not parameter.is_meta:
            octets = full_tensor(parameter).contiguous().view(-1).view(torch.uint8)
            sampled = octets[:: len(octets) // _HASHED_VALUES | 1]
            total = sum(int(part.sum()) for part in octets.split(2**24))
            key.update(f"{parameter.dtype} {total}".encode() + bytes(sampled.tolist()))
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and not (is_idle and hasattr(layer, "lora_B")):
            state = layer.active_adapters, layer.disable_adapters, layer.merged, getattr(layer, "scaling", None)
            key.update(repr(state).encode())
