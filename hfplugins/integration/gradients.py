"""Gradients of the trainer's loss with respect to the weights, taken without touching `.grad` or the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data.side_data import Batch, SideData
from ..distributed import ranks
from ..distributed.layouts import Layout
from ..distributed.weights import Shards
from ..isolation import eval_mode
from .losses import Losses, unscaled
from .row_gradients import RowGradients

Keep = Callable[[str, Tensor], Tensor]


class Gradients:
    """Means and sums of squares of gradients, as this rank's shards."""

    def __init__(self, losses: Losses, layout: Layout) -> None:
        self._losses = losses
        self._layout = layout
        self._sharded = layout.kind != "replicated"

    def mean(self, batches: Sequence[Batch], weights: Sequence[float]) -> tuple[Tensor, Shards]:
        """The sum of the batches' weighted losses, averaged over the ranks, and this rank's share of its gradient."""

        def averaged_share(name: str, whole: Tensor) -> Tensor:
            whole = whole.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            return self._share(name, ranks.total(whole).div_(ranks.count()) if ranks.count() > 1 else whole)

        names, losses = list(self._layout.parameters), list[Tensor]()
        found: Shards = {}
        # Replicated ranks may use different weights (experts), so they meet only afterwards, in a fixed order.
        for batch, weight in zip(batches, weights, strict=True):
            loss, own = self._differentiate(batch, names, averaged_share if self._sharded else _whole, weight)
            losses.append(loss)
            while own:
                name, part = own.popitem()
                found[name] = found[name].float() + part if name in found else part
        result = {name: found.pop(name) if name in found else self._zeros(name) for name in names}
        loss = ranks.total(torch.stack(losses).sum()) / ranks.count()
        return loss, result if self._sharded else {name: averaged_share(name, result.pop(name)) for name in names}

    def squared(self, data: SideData, names: list[str], per_row: bool) -> Shards:
        """The sum of squared gradients, over rows or over evaluation-sized batches, in eval mode."""
        trainer = self._losses.trainer
        size = trainer.args.per_device_eval_batch_size
        hidden = trainer.args.disable_tqdm or ranks.index() > 0
        with (
            eval_mode(trainer.model),
            tqdm(total=len(data), desc="Squared gradients", unit="row", disable=hidden) as progress,
        ):
            # A batch that training can hold fits here too, and `auto_find_batch_size` lowers it.
            if per_row and (rows := min(size, trainer._train_batch_size)) > 1:
                batched = self._row_gradients(data, names)
                if batched is not None:
                    return self._sum_batched(batched, batched.groups(rows), progress)
            return self._sum_looped(data, ranks.groups(range(len(data)), 1 if per_row else size), names, progress)

    def _row_gradients(self, data: SideData, names: list[str]) -> RowGradients | None:
        """The batched way, if it suits these weights and reproduces the gradients of single rows."""
        batched = RowGradients(self._losses, self._layout, data, names)
        suits = batched.applies() and batched.calibrate(lambda batch: self._gradient(batch, names, _whole))
        return batched if all(ranks.gather(suits)) else None

    def _sum_batched(self, batched: RowGradients, groups: list[Sequence[int]], progress: tqdm) -> Shards:
        device = self._losses.trainer.args.device
        sums = {name: torch.zeros(self._layout.shape(name), device=device) for name in batched.names}
        for group, counts in _dealt(groups, progress):
            for name, squares in batched.squares(group).items():
                if counts:
                    sums[name] += squares.to(device)
        return {name: self._share(name, ranks.total(sums.pop(name))) for name in batched.names}

    def _sum_looped(self, data: SideData, groups: list[Sequence[int]], names: list[str], progress: tqdm) -> Shards:
        sums = {name: self._zeros(name) for name in names}
        # A rank that holds a share of the sum sees every row, and keeps that share of each gradient.
        for group, counts in _dealt(groups, progress, hands=1 if self._sharded else ranks.count()):
            for name, share in self._gradient(data.collate(group), names, self._share).items():
                if counts:
                    sums[name].addcmul_(share, share)
        return sums if self._sharded else {name: ranks.total(total) for name, total in sums.items()}

    def _gradient(self, batch: Batch, names: list[str], keep: Keep) -> Shards:
        return self._differentiate(batch, names, keep, 1.0)[1]

    def _differentiate(self, batch: Batch, names: list[str], keep: Keep, weight: float) -> tuple[Tensor, Shards]:
        """The loss, and `keep(name, whole gradient)` for each weight in use. A whole gradient is let go at once."""

        def attempt(scale: float) -> tuple[tuple[Tensor, Shards], list[Tensor]]:
            kept: Shards = {}

            def take(name: str, gradient: Tensor | None) -> Tensor | None:
                if gradient is None:
                    return None
                part = keep(name, unscaled(gradient, scale))
                kept[name] = kept[name] + part if name in kept else part
                return gradient.new_zeros(()).expand_as(gradient) if type(gradient) is Tensor else None

            with self._losses.probing(batch) as compute, self._layout.leaves(names) as leaves, ExitStack() as hooks:
                loss = compute() * weight
                for name, leaf in leaves:
                    hooks.enter_context(leaf.register_hook(partial(take, name)))
                torch.autograd.grad(loss * scale, [leaf for _, leaf in leaves], allow_unused=True)
            return (loss.detach().float(), kept), list(kept.values())

        return self._losses.without_overflow(attempt)

    def _share(self, name: str, whole: Tensor) -> Tensor:
        share = self._layout.share(name, whole)
        return share.to(self._layout.weight(name).device, torch.float32, copy=self._sharded)

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros_like(self._layout.weight(name), dtype=torch.float32)


def _whole(name: str, gradient: Tensor) -> Tensor:
    return gradient


def _dealt(groups: list[Sequence[int]], progress: tqdm, hands: int = 0) -> Iterator[tuple[Sequence[int], bool]]:
    for own, deal in zip(ranks.dealt(groups, hands), ranks.groups(groups, hands or ranks.count()), strict=True):
        yield own
        progress.update(sum(map(len, deal)))
