"""Small steps on weights in half precision, which rounding to the nearest value would lose."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .weights import Shards, Weights


@contextmanager
def shifted_on_average(
    weights: Weights, direction: Shards, factor: float | Tensor, generator: Callable[..., torch.Generator]
) -> Iterator[None]:
    """`weights.shifted`, with stochastic rounding where a weight has no fp32 copy. `generator` is the host's."""
    present = {name: weights._layout.weight(name) for name in direction}
    steps = {
        name: _rounded(weight.float() + float(factor) * direction[name], weight.dtype, generator, name) - weight
        for name, weight in present.items()
        if weight.element_size() < 4
    }
    exact = {name: shard for name, shard in direction.items() if name not in steps}
    with ExitStack() as shifts:
        for shards, scale in ((exact, factor), (steps, 1.0)):
            if shards:
                shifts.enter_context(weights.shifted(shards, scale))
        yield


def _rounded(values: Tensor, dtype: torch.dtype, generator: Callable[..., torch.Generator], key: str) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, and is their mean over the draws."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    draws = torch.rand(values.shape, generator=generator(key, device=values.device), device=values.device)
    return torch.where(draws * (other - nearest).abs() < error.abs(), other, nearest)
