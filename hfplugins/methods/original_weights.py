"""Single weights of another model, read without loading all of it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..distributed.module_names import plain_name
from ..distributed.parameters import full_shape, full_tensor
from ..errors import UsageError
from ..lm.loading import SAFETENSORS_FILES, SavedWeights
from ..messages import explained


class OriginalWeights:
    """`source` is a model, a folder or a Hub name, and `argument` what the user passed it as."""

    def __init__(self, source: Any, argument: str, prefix: str) -> None:
        self._argument, self._prefix = argument, f"{prefix}."
        self._weights: Mapping[str, Tensor]
        if isinstance(source, nn.Module):
            self._weights = {plain_name(n): p for n, p in source.named_parameters(remove_duplicate=False)}
        else:
            with explained(f"`{argument}` is {source}, whose safetensors cannot be read", OSError, ValueError):
                if not (weights := SavedWeights(source, SAFETENSORS_FILES)):
                    raise FileNotFoundError(f"it has no {SAFETENSORS_FILES[0]}")
            self._weights = weights
        self._keys = {key.removeprefix(self._prefix): key for key in self._weights}

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if (key := self._keys.get(name.removeprefix(self._prefix))) is None:
            raise UsageError(
                f"`{self._argument}` has no weight {name}. It must have the architecture of the adapter's model. If "
                "loading renames or ties its weights, pass the loaded model."
            )
        own = self._weights.shape(key) if isinstance(self._weights, SavedWeights) else full_shape(self._weights[key])
        if tuple(own) != shape:
            raise UsageError(f"{name} has the shape {shape}, but {tuple(own)} in `{self._argument}`.")

    def __getitem__(self, name: str) -> Tensor:
        weight = full_tensor(self._weights[self._keys[name.removeprefix(self._prefix)]])
        if not weight.is_floating_point() or weight.element_size() < 2:
            raise UsageError(f"`{self._argument}` is quantised, which hides what alignment changed. Pass the original.")
        return weight
