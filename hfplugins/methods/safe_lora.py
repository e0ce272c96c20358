"""Safe LoRA (Hsu et al. 2024, arXiv 2405.16833): turn an adapter's updates toward what alignment changed."""

import os
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..distributed import ranks
from ..distributed.module_names import named_modules
from ..distributed.parameters import full_tensor, overwrite
from ..errors import UsageError, check_count
from ..lm.adapters import rewrites_weights
from ..plugin import Host, Plugin
from .original_weights import OriginalWeights

Source = str | os.PathLike[str] | nn.Module

_DEFAULT_LAYERS = 10


def safe_lora(
    model: nn.Module,
    base_model: Source,
    *,
    aligned_model: Source | None = None,
    num_layers: int | None = None,
    threshold: float | None = None,
) -> dict[str, float]:
    """Project the LoRA adapter of `model` in place, and return the cosine of each layer that was changed.

    With `V = W_aligned - W_base` and `C = V @ V.T / ‖V‖`, B becomes `C @ B` where `cosine(C @ B @ A, B @ A)` is low.

    Args:
        model: An aligned model with a trained LoRA adapter.
        base_model: The model before it was aligned: a Hub name, a folder or a model.
        aligned_model: By default the weights under the adapter. It is needed if those are quantised.
        num_layers: Project so many of the least similar layers: 10, unless `threshold` is set.
        threshold: In place of `num_layers`, project every layer whose cosine is under this.
    """
    _check_options(base_model, aligned_model, num_layers, threshold)
    projection = _Projection(model, base_model, aligned_model)
    return projection.apply(num_layers, threshold, lambda name, parameter, value: overwrite(parameter, value))


class SafeLoraCallback(Plugin):
    """Safe LoRA as a callback: it calls `safe_lora`, with these arguments, on the final weights of a LoRA run."""

    def __init__(
        self,
        base_model: Source,
        *,
        aligned_model: Source | None = None,
        num_layers: int | None = None,
        threshold: float | None = None,
    ) -> None:
        _check_options(base_model, aligned_model, num_layers, threshold)
        self.base_model, self.aligned_model = base_model, aligned_model
        self.num_layers, self.threshold = num_layers, threshold
        self._is_pending = False

    def setup(self, host: Host) -> None:
        names = _Projection(host.model, self.base_model, self.aligned_model).names
        if frozen := set(names).difference(host.weights.names):
            raise UsageError(f"{min(frozen)} is not trained. Call `safe_lora` on the model after training instead.")
        self._is_pending = True

    def adjust_final_weights(self, host: Host) -> None:
        projection = _Projection(host.model, self.base_model, self.aligned_model)
        changed = projection.apply(self.num_layers, self.threshold, lambda n, _, value: host.weights.assign(n, value))
        self._is_pending = False
        host.log_now(projected_layers=len(changed))

    def objection_to_push(self) -> str | None:
        return "Safe LoRA has not projected the adapter yet" if self._is_pending else None


class _Projection:
    def __init__(self, model: nn.Module, base_model: Source, aligned_model: Source | None) -> None:
        self._layers = lora_layers(model)
        prefix = next((each.base_model_prefix for each in model.modules() if isinstance(each, PreTrainedModel)), "")
        self._base = OriginalWeights(base_model, "base_model", prefix)
        self._aligned = None if aligned_model is None else OriginalWeights(aligned_model, "aligned_model", prefix)
        for name, layer in self._layers.items():
            shape = (layer.out_features, layer.in_features)
            for source in filter(None, (self._base, self._aligned)):
                source.check(f"{name}.weight", shape[::-1] if layer.fan_in_fan_out else shape)
        if not any(self._alignment(name).any() for name in self._layers):
            raise UsageError(
                "`base_model` has the same weights as the aligned model in every layer with an adapter. It must be "
                "the model before alignment. If alignment is an adapter, merge that first, and train a new one."
            )

    @property
    def names(self) -> list[str]:
        """Of the parameters that may be written."""
        return [f"{name}.lora_B.{layer.active_adapters[0]}.weight" for name, layer in self._layers.items()]

    def apply(
        self, num_layers: int | None, threshold: float | None, write: Callable[[str, Tensor, Tensor], None]
    ) -> dict[str, float]:
        cosines, writes = {}, {}
        for (name, layer), parameter_name in zip(self._layers.items(), self.names, strict=True):
            down, up = (side[layer.active_adapters[0]].weight for side in (layer.lora_A, layer.lora_B))
            a, b = full_tensor(down).float(), full_tensor(up).float()
            v = self._alignment(name).to(b.device)
            with torch.autocast(b.device.type, enabled=False):
                projected = v @ (v.T @ b) / v.norm()
                cosine = _cosine(projected, b, a)
            if cosine.isfinite():  # otherwise alignment or training has left the layer alone
                cosines[name], writes[name] = float(cosine), (parameter_name, up, projected)
        cosines = ranks.broadcast(cosines)
        order = sorted(cosines, key=cosines.__getitem__)
        count = _DEFAULT_LAYERS if num_layers is None else num_layers
        chosen = order[:count] if threshold is None else [name for name in order if cosines[name] < threshold]
        for name in chosen:
            write(*writes[name])
        spread = f", whose cosines are from {cosines[order[0]]:.2f} to {cosines[order[-1]]:.2f}" if order else ""
        ranks.report(f"Safe LoRA projected {len(chosen)} of the {len(order)} layers that it could{spread}.")
        return {name: cosines[name] for name in chosen}

    def _alignment(self, name: str) -> Tensor:
        """V, shaped (out, in). The two are rounded alike first, or rounding would count as alignment."""
        layer, key = self._layers[name], f"{name}.weight"
        aligned = full_tensor(layer.get_base_layer().weight) if self._aligned is None else self._aligned[key]
        base = self._base[key].to(aligned.device)
        if aligned.shape != base.shape or not aligned.is_floating_point() or aligned.element_size() < 2:
            raise UsageError("The model is quantised, which hides what alignment changed. Pass `aligned_model`.")
        dtype = min(aligned.dtype, base.dtype, key=lambda each: each.itemsize)
        difference = aligned.to(dtype).float() - base.to(dtype).float()
        return difference.T if layer.fan_in_fan_out else difference


def _cosine(first: Tensor, second: Tensor, a: Tensor) -> Tensor:
    """Of `first @ a` and `second @ a`, neither of which is built."""
    gram = a @ a.T

    def inner(x: Tensor, y: Tensor) -> Tensor:
        return (x.T @ y * gram).sum()

    return inner(first, second) / inner(first, first).sqrt() / inner(second, second).sqrt()


def lora_layers(model: nn.Module) -> dict[str, Any]:
    """Those of linear layers. Adapters of embeddings, convolutions and fused experts are left as they are."""
    layers = {
        name: layer
        for name, layer in named_modules(model).items()
        if isinstance(layer, LoraLayer) and not hasattr(layer, "parameter_name")
        if any(isinstance(down, nn.Linear) for key, down in layer.lora_A.items() if key in layer.active_adapters)
    }
    if not layers:
        raise UsageError("Safe LoRA changes a LoRA adapter on linear layers, and the model has none.")
    for name, layer in layers.items():
        adapter, *others = layer.active_adapters
        configs = getattr(model, "peft_config", {}).values()
        problems = {
            "has several active adapters": others,
            "is merged": layer.merged,
            "is a variant, such as DoRA": adapter in layer.lora_variant,
            "was initialised by changing the weight under it": any(map(rewrites_weights, configs)),
        }
        if problem := next((text for text, holds in problems.items() if holds), None):
            raise UsageError(f"Safe LoRA needs the update to be B @ A, and the adapter of {name} {problem}.")
    return layers


def _check_options(base_model: Any, aligned_model: Any, num_layers: int | None, threshold: float | None) -> None:
    for name, source in {"base_model": base_model, "aligned_model": aligned_model or base_model}.items():
        if not isinstance(source, str | os.PathLike | nn.Module):
            raise UsageError(f"`{name}` must be a Hub name, a folder or a model; got {source!r:.80}.")
    if num_layers is not None and threshold is not None:
        raise UsageError("Set `num_layers` or `threshold`, not both.")
    if num_layers is not None:
        check_count("num_layers", num_layers, least=0)
    if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise UsageError(f"`threshold` is a cosine from 0 to 1; got {threshold!r}.")
