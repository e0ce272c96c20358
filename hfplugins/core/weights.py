"""Arithmetic on a rank's share of the trainable weights, the same under every layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from . import ranks
from .errors import UsageError
from .shards import Layout

Shards = dict[str, Tensor]
"""By parameter name, this rank's share of a value that has one number per weight."""

# Elements per piece of work. A CPU piece stays in cache between its operations; elsewhere launches cost more.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**16, 2**24


class Pull(NamedTuple):
    """What `Weights.pull` did, over all ranks."""

    penalty: Tensor
    gradient_norm: Tensor
    task_gradient_norm: Tensor


class Update:
    """The gradients of one optimizer step, shared by all plugins while they may be edited."""

    def __init__(self) -> None:
        self.loss_scale: float | None = None  # None while the gradients are out of reach
        self.task_gradient_norm: Tensor | None = None


class Weights:
    """One plugin's view of the trainable weights. Every rank must make the same calls in the same order."""

    def __init__(self, layout: Layout, stored: dict[str, Shards], update: Update, device: torch.device) -> None:
        self._layout = layout
        self._stored = stored
        self._update = update
        self._device = device

    @property
    def names(self) -> list[str]:
        """The trainable parameters."""
        return list(self._layout.parameters)

    def keep(self, name: str, make: Callable[[], Shards]) -> Shards:
        """Call `make` once for this model. Its result is saved with every checkpoint and restored on resume."""
        if name not in self._stored:
            self._stored[name] = make()
        return self._stored[name]

    def snapshot(self, name: str, *, only: Iterable[str] | None = None, retake: bool = False) -> Shards:
        """An fp32 copy of the weights, kept like `keep`'s. `retake` overwrites it in place with the present ones."""
        weight = self._layout.weight
        names = self.names if only is None else only
        shards = self.keep(name, lambda: {n: weight(n).to(torch.float32, copy=True) for n in names})
        if retake:
            for n, shard in shards.items():
                shard.copy_(weight(n))
        return shards

    def restore(self, snapshot: Shards) -> None:
        """Write a snapshot back, to the master copies too. The optimizer's state is left as it is."""
        for name, shard in snapshot.items():
            self._layout.weight(name).copy_(shard)
        self._layout.publish()

    @contextmanager
    def shifted(self, direction: Shards, factor: float | Tensor) -> Iterator[None]:
        """Use `w + factor * direction` for the probes in this context, then exactly `w` again."""
        before = {name: self._layout.weight(name).clone() for name in direction}
        try:
            for name, shard in direction.items():
                self._layout.weight(name).add_(shard, alpha=float(factor))
            self._layout.publish()
            yield
        finally:
            self.restore(before)

    def pull(self, toward: Shards, strength: float, importance: Shards | None = None) -> Pull:
        """Add the gradient of `strength / 2 * sum(importance * (w - toward)**2)`. For `before_update` only."""
        loss_scale, task_gradient_norm = self._open_gradients()
        sums = {}
        for name, anchor in toward.items():
            tensors = [self._layout.weight(name), anchor, self._layout.gradient(name)]
            parts = []
            for weight, start, gradient, *factor in _pieces(*tensors, *([importance[name]] if importance else [])):
                offset = weight - start
                force = offset * factor[0] if factor else offset
                gradient.add_(force, alpha=strength * loss_scale)
                energy = _dot(force, offset)
                parts += [energy, _dot(force, force) if factor else energy]
            sums[name] = torch.stack(parts).view(-1, 2).sum(0)
        energy, squared_force = self.sum(sums)
        return Pull(strength / 2 * energy, strength * squared_force.sqrt(), task_gradient_norm)

    def add_to_gradient(self, values: Shards, factor: float = 1.0) -> None:
        """Add `factor * values` to the step's gradient. For `before_update` only."""
        loss_scale, _ = self._open_gradients()
        for name, shard in values.items():
            self._layout.gradient(name).add_(shard, alpha=factor * loss_scale)

    def squared_distance(self, snapshot: Shards) -> Tensor:
        """`sum((w - snapshot)**2)` over all ranks."""
        weight = self._layout.weight
        return self.sum({n: _sum_of_squares(w - s for w, s in _pieces(weight(n), snapshot[n])) for n in snapshot})

    def norm(self, values: Shards) -> Tensor:
        """The Euclidean norm of `values` over all ranks."""
        return self.sum({n: _sum_of_squares(piece for (piece,) in _pieces(v)) for n, v in values.items()}).sqrt()

    def sum(self, values: Mapping[str, Tensor]) -> Tensor:
        """Add up one small tensor per share, over parameters and ranks. A replicated share counts once."""
        stacked = torch.stack([value.to(self._device, torch.float32) for value in values.values()])
        copies = torch.tensor([self._layout.copies(name) for name in values], device=self._device)
        return ranks.total((stacked.movedim(0, -1) / copies).sum(-1))

    def gather(self, values: Shards) -> dict[str, Tensor]:
        """The whole tensors, in the parameters' shapes, on every rank's CPU."""
        gathered = {}
        for name, shard in values.items():
            whole = torch.zeros(self._layout.shape(name), device=self._device)
            self._layout.share(name, whole).copy_(shard)
            gathered[name] = ranks.total(whole).div_(self._layout.copies(name)).cpu()
        return gathered

    def _open_gradients(self) -> tuple[float, Tensor]:
        """The loss scale on the gradients, and their norm before any plugin added to them."""
        update = self._update
        if update.loss_scale is None:
            raise UsageError("Gradients can be changed only in `before_update`.")
        if update.task_gradient_norm is None:
            update.task_gradient_norm = self.norm({n: self._layout.gradient(n) for n in self.names}) / update.loss_scale
        return update.loss_scale, update.task_gradient_norm


def _pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching views of equally shaped tensors, so that no temporary is as large as a large weight."""
    first = tensors[0]
    limit = _CPU_PIECE if first.is_cpu else _ACCELERATOR_PIECE
    if first.numel() <= limit:
        return [tensors]
    rows = max(1, limit * len(first) // first.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.reshape(-1).float(), b.reshape(-1).float())


def _sum_of_squares(pieces: Iterable[Tensor]) -> Tensor:
    return torch.stack([_dot(piece, piece) for piece in pieces]).sum()
