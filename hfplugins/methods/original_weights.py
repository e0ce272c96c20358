"""Single weights of another model, read without loading the whole of it."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from ..distributed.module_names import plain_name
from ..distributed.parameters import read_whole, whole_shape
from ..errors import UsageError


class OriginalWeights:
    """`source` is a model, a folder or a Hub name, and `argument` what the user passed it as."""

    def __init__(self, source: Any, argument: str, prefix: str) -> None:
        self._argument, self._prefix = argument, f"{prefix}."
        if isinstance(source, nn.Module):
            found: dict[str, Any] = {plain_name(n): p for n, p in source.named_parameters(remove_duplicate=False)}
        else:
            try:
                found = _files(os.fspath(source))
            except (OSError, ValueError, KeyError, SafetensorError) as error:
                raise UsageError(f"`{argument}` is {source}, whose safetensors cannot be read: {error}") from error
        self._found = {name.removeprefix(self._prefix): (name, where) for name, where in found.items()}

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        key, where = self._found.get(name.removeprefix(self._prefix), (name, None))
        if where is None:
            raise UsageError(
                f"`{self._argument}` has no weight {name}. It must have the architecture of the adapter's model. If "
                "loading renames or ties its weights, pass the loaded model."
            )
        if isinstance(where, str):
            with safe_open(where, "pt") as file:
                own = file.get_slice(key).get_shape()
        else:
            own = whole_shape(where)
        if tuple(own) != shape:
            raise UsageError(f"{name} has the shape {shape}, but {tuple(own)} in `{self._argument}`.")

    def __getitem__(self, name: str) -> Tensor:
        key, where = self._found[name.removeprefix(self._prefix)]
        if isinstance(where, str):
            with safe_open(where, "pt") as file:
                weight = file.get_tensor(key)
        else:
            weight = read_whole(where)
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise UsageError(f"`{self._argument}` is quantised, which hides what alignment changed. Pass the original.")
        return weight


def _files(source: str) -> dict[str, str]:
    """The file of each weight."""
    if index := cached_file(source, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
        parts = json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"]
        paths = {part: cached_file(source, part) for part in set(parts.values())}
        return {name: paths[part] for name, part in parts.items()}
    if not (path := cached_file(source, SAFE_WEIGHTS_NAME)):
        raise FileNotFoundError(f"it has no {SAFE_WEIGHTS_NAME}")
    with safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys(), path)
