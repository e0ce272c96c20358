"""Arithmetic on a rank's shard of the trainable weights, the same under every layout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import UsageError, check_choice
from . import ranks
from .bundles import Pieces, add_pull, bundled, measured_pull, sum_of_squares
from .layouts import Layout

Shards = dict[str, Tensor]
"""By parameter name, this rank's shard of a value that has one number per weight."""

Rng = Callable[..., torch.Generator]


class Pull(NamedTuple):
    """What `Weights.pull` did, over all ranks. What it was not asked to measure may be NaN."""

    penalty: Tensor
    gradient_norm: Tensor
    task_gradient_norm: Tensor


class Update:
    """The gradients of one optimizer step, shared by all plugins while they may be edited."""

    def __init__(self) -> None:
        self.loss_scale: float | None = None  # None while the gradients are out of reach
        self.task_gradient_norm: Tensor | None = None
        self.plugins_follow = False  # which may ask for that norm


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
            shards = make()
            is_dict = isinstance(shards, dict)
            if misfits := mismatched_shards(shards, self._layout) if is_dict else [type(shards).__name__]:
                raise UsageError(
                    f"`keep({name!r}, ...)` takes a tensor per trainable parameter, shaped like a snapshot's, and "
                    f"{misfits[0]!r} is not one. Put other state in `state_dict`, as numbers and lists."
                )
            self._stored[name] = shards
        return self._stored[name]

    def snapshot(
        self, name: str, *, only: Iterable[str] | None = None, retake: bool = False, fp32: bool = True
    ) -> Shards:
        """A copy of the weights, kept like `keep`'s. `retake` overwrites it in place with the present ones.

        Without `fp32` it has the weights' own types, so that `swapped` need not convert it.
        """
        weight = self._layout.weight
        dtypes = {n: torch.float32 if fp32 else weight(n).dtype for n in (self.names if only is None else only)}
        shards = self.keep(name, lambda: {n: weight(n).to(dtype, copy=True) for n, dtype in dtypes.items()})
        for n, shard in shards.items():
            if retake:
                shard.copy_(weight(n))
            elif not fp32:
                shards[n] = shard.to(weight(n).dtype)  # a checkpoint's may have another
        return shards

    def restore(self, snapshot: Shards) -> None:
        """Write a snapshot back, to the master copies too. The optimizer's state is left as it is."""
        for name, shard in snapshot.items():
            self._layout.weight(name).copy_(shard)
        self._layout.publish()

    def assign(self, name: str, full: Tensor) -> None:
        """Set a trainable weight from the same full tensor on every rank, master copy included."""
        self.restore({name: self._layout.shard(name, full.contiguous())})

    @contextmanager
    def swapped(self, snapshot: Shards) -> Iterator[None]:
        """Use a snapshot's weights in this context. The snapshot holds the present ones meanwhile, to spare a copy."""

        def swap() -> None:
            for name, shard in snapshot.items():
                self._layout.exchange(name, shard)
            self._layout.publish()

        swap()
        try:
            yield
        finally:
            swap()

    @contextmanager
    def shifted(self, direction: Shards, factor: float | Tensor, *, generator: Rng | None = None) -> Iterator[None]:
        """Use `w + factor * direction` for the probes in this context, then exactly `w` again.

        With the host's `generator`, weights in half precision are rounded stochastically, so a small step is not lost.
        """
        before = {name: self._layout.weight(name).clone() for name in direction}
        factor = float(factor)
        try:
            for name, shard in direction.items():
                weight = self._layout.weight(name)
                if generator is not None and weight.element_size() < 4:
                    exact = weight.float() + factor * shard
                    weight.copy_(_rounded(exact, weight.dtype, generator(name, device=weight.device)))
                else:
                    weight.add_(shard, alpha=factor)
            self._layout.publish()
            yield
        finally:
            self.restore(before)

    def pull(
        self,
        toward: Shards,
        strength: float,
        importance: Shards | None = None,
        *,
        measure: Literal["all", "penalty", "nothing"] = "all",
    ) -> Pull:
        """Add the gradient of `strength / 2 * sum(importance * (w - toward)**2)`. For `before_update` only.

        Measuring all takes about as long again as adding. The gradient is the same to the bit.
        """
        check_choice("measure", measure, "all", "penalty", "nothing")
        layout, update, loss_scale = self._layout, self._update, self._loss_scale()
        tensors = {
            name: [
                layout.weight(name),
                toward[name],
                layout.gradient(name),
                *([importance[name]] if importance else []),
            ]
            for name in self._pulled(toward)
        }
        notes_task = update.task_gradient_norm is None and (measure == "all" or update.plugins_follow)
        if notes_task and any(name not in tensors and layout.has_gradient(name) for name in self.names):
            self._note_task_gradient()
            notes_task = False
        factor = strength * loss_scale
        if measure == "nothing" and not notes_task:  # which spares a collective too
            for group in self._alike(tensors).values():
                for bundle in bundled(group):
                    add_pull(factor, *bundle)
            return Pull(*[torch.tensor(torch.nan)] * 3)
        measured = partial(measured_pull, factor, measure == "all", notes_task)
        energy, squared_force, squared_gradient = self._total(measured, tensors, shape=(3,))
        if notes_task:
            update.task_gradient_norm = squared_gradient.sqrt() / loss_scale
        task = squared_gradient if update.task_gradient_norm is None else update.task_gradient_norm
        return Pull(strength / 2 * energy, strength * squared_force.sqrt(), task)

    def add_to_gradient(self, values: Shards, factor: float = 1.0) -> None:
        """Add `factor * values` to the step's gradient. For `before_update` only."""
        self._note_task_gradient()
        if gradients := list(map(self._layout.gradient, values)):
            torch._foreach_add_(gradients, list(values.values()), alpha=factor * self._loss_scale())

    def squared_distance(self, snapshot: Shards) -> Tensor:
        """`sum((w - snapshot)**2)` over all ranks."""
        pairs = {name: [self._layout.weight(name), shard] for name, shard in snapshot.items()}
        return self._total(lambda weights, shards: sum_of_squares(torch._foreach_sub(weights, shards)), pairs)

    def norm(self, values: Shards) -> Tensor:
        """The Euclidean norm of `values` over all ranks."""
        return self._total(sum_of_squares, {name: [shard] for name, shard in values.items()}).sqrt()

    def sum(self, values: Mapping[str, Tensor]) -> Tensor:
        """Add up one small tensor per shard, over parameters and ranks. A replicated shard counts once."""
        stacked = torch.stack([value.to(self._device, torch.float32) for value in values.values()])
        replicas = torch.tensor([self._layout.replicas(name) for name in values], device=self._device)
        return ranks.all_reduce((stacked.movedim(0, -1) / replicas).sum(-1))

    def gather(self, values: Shards) -> dict[str, Tensor]:
        """The full tensors, in the parameters' shapes, on every rank's CPU."""
        return {name: self._layout.unshard(name, shard, self._device).cpu() for name, shard in values.items()}

    def _loss_scale(self) -> float:
        """That which is on the gradients."""
        if self._update.loss_scale is None:
            raise UsageError("Gradients can be changed only in `before_update`.")
        return self._update.loss_scale

    def _note_task_gradient(self) -> None:
        """Its norm, before any plugin has added to it."""
        update, layout, loss_scale = self._update, self._layout, self._loss_scale()
        if update.task_gradient_norm is None:
            gradients = {name: layout.gradient(name) for name in self.names if layout.has_gradient(name)}
            update.task_gradient_norm = self.norm(gradients) / loss_scale

    def _pulled(self, anchor: Shards) -> list[str]:
        """All but the unused weights that are frozen or have not moved. Given a gradient, those would decay."""
        layout = self._layout
        if idle := {name for name in anchor if not layout.has_gradient(name)}:
            trainable = [name for name in idle if layout.parameters[name].requires_grad]
            differs = [(layout.weight(name) != anchor[name]).any().to(self._device) for name in trainable]
            moved = list(compress(trainable, torch.stack(differs).tolist())) if differs else []
            idle = idle.difference(*ranks.gather(moved))
        return [name for name in anchor if name not in idle]

    def _total(
        self, function: Callable[..., Tensor], tensors: Mapping[str, Pieces], shape: tuple[int, ...] = ()
    ) -> Tensor:
        """Call `function` on bundles of pieces, a list for each of a parameter's tensors, and sum over all ranks."""
        total = torch.zeros(shape, device=self._device)
        for (replicas, _), group in self._alike(tensors).items():
            total += torch.stack([function(*bundle) for bundle in bundled(group)]).sum(0).to(self._device) / replicas
        return ranks.all_reduce(total)

    def _alike(self, tensors: Mapping[str, Pieces]) -> dict[tuple[int, torch.device], list[Pieces]]:
        """By how many ranks hold them, and by device."""
        alike = defaultdict(list)
        for name, own in tensors.items():
            alike[self._layout.replicas(name), own[0].device].append(own)
        return alike


def mismatched_shards(shards: Shards, layout: Layout) -> list[str]:
    """The entries that are not this rank's shard of a trainable parameter."""
    return [
        name
        for name, shard in shards.items()
        if name not in layout.parameters or getattr(shard, "shape", None) != layout.weight(name).shape
    ]


def _rounded(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, and is their mean over the draws."""
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    draws = torch.rand(values.shape, generator=generator, device=values.device)
    return torch.where(draws * (other - nearest).abs() < error.abs(), other, nearest)
