"""Gradients of the trainer's loss with respect to the weights, taken without touching `.grad` or the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import Trainer

from ..data.side_data import Batch, SideData
from ..distributed import ranks
from ..distributed.layouts import Layout
from ..distributed.weights import Shards
from ..lm.batching import batched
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
        """The sum of the batches' weighted losses, averaged over the ranks, and this rank's shard of its gradient."""
        names, losses = list(self._layout.parameters), list[Tensor]()
        found: Shards = {}
        # Replicated ranks may use different weights (experts), so they meet only afterwards, in a fixed order.
        for batch, weight in zip(batches, weights, strict=True):
            loss, own = self._differentiate(batch, names, self._averaged_shard if self._sharded else _full, weight)
            losses.append(loss)
            while own:
                name, part = own.popitem()
                found[name] = found[name].float() + part if name in found else part
        result = {name: found.pop(name) if name in found else self._zeros(name) for name in names}
        loss = ranks.all_reduce(torch.stack(losses).sum()) / ranks.world_size()
        return loss, result if self._sharded else {name: self._averaged_shard(name, result.pop(name)) for name in names}

    def hand_over(self, batches: Sequence[Batch], weights: Sequence[float], take: Callable[[Shards], None]) -> Tensor:
        """As `mean`, but the shards go to `take`, one by one if they can, so that no second gradient is held."""
        may_repeat = self._losses.loss_scale() != 1  # after an overflow
        if may_repeat or (ranks.world_size() > 1 and not self._sharded):
            loss, gradient = self.mean(batches, weights)
            take(gradient)
            return loss

        def keep(name: str, full: Tensor) -> Tensor:
            take({name: self._averaged_shard(name, full) if self._sharded else full})
            return full.new_zeros(())

        names, passes = list(self._layout.parameters), zip(batches, weights, strict=True)
        losses = [self._differentiate(batch, names, keep, weight)[0] for batch, weight in passes]
        return ranks.all_reduce(torch.stack(losses).sum()) / ranks.world_size()

    def squared(self, data: SideData, names: list[str], per_row: bool) -> Shards:
        """The sum of squared gradients, over rows or over evaluation-sized batches, in eval mode."""
        trainer = self._losses.trainer
        size = trainer.args.per_device_eval_batch_size
        with self._losses.evaluating(), progress_bar(trainer, "Squared gradients", len(data)) as progress:
            # A batch that training can hold fits here too, and `auto_find_batch_size` lowers it.
            if per_row and (rows := min(size, trainer._train_batch_size)) > 1:
                by_row = self._row_gradients(data, names)
                if by_row is not None:
                    return self._sum_batched(by_row, by_row.groups(rows), progress)
            return self._sum_looped(data, batched(range(len(data)), 1 if per_row else size), names, progress)

    def _row_gradients(self, data: SideData, names: list[str]) -> RowGradients | None:
        """The batched way, if it suits these weights and reproduces the gradients of single rows."""
        by_row = RowGradients(self._losses, self._layout, data, names)
        suits = by_row.applies() and by_row.calibrate(lambda batch: self._gradient(batch, names, _full))
        return by_row if all(ranks.gather(suits)) else None

    def _sum_batched(self, by_row: RowGradients, groups: list[Sequence[int]], progress: tqdm) -> Shards:
        device = self._losses.trainer.args.device
        sums = {name: torch.zeros(self._layout.shape(name), device=device) for name in by_row.names}
        for group, counts in _with_progress(groups, progress):
            for name, squares in by_row.squares(group).items():
                if counts:
                    sums[name] += squares.to(device)
        return {name: self._shard(name, ranks.all_reduce(sums.pop(name))) for name in by_row.names}

    def _sum_looped(self, data: SideData, groups: list[Sequence[int]], names: list[str], progress: tqdm) -> Shards:
        sums = {name: self._zeros(name) for name in names}
        # A rank that holds a shard of the sum sees every row, and keeps that shard of each gradient.
        for group, counts in _with_progress(groups, progress, split=not self._sharded):
            for name, shard in self._gradient(data.collate(group), names, self._shard).items():
                if counts:
                    sums[name].addcmul_(shard, shard)
        return sums if self._sharded else {name: ranks.all_reduce(total) for name, total in sums.items()}

    def _gradient(self, batch: Batch, names: list[str], keep: Keep) -> Shards:
        return self._differentiate(batch, names, keep, 1.0)[1]

    def _differentiate(self, batch: Batch, names: list[str], keep: Keep, weight: float) -> tuple[Tensor, Shards]:
        """The loss, and `keep(name, full gradient)` for each weight in use. A full gradient is let go at once."""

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

    def _averaged_shard(self, name: str, full: Tensor) -> Tensor:
        full, size = full.to(torch.float32, memory_format=torch.contiguous_format, copy=True), ranks.world_size()
        return self._shard(name, ranks.all_reduce(full).div_(size) if size > 1 else full)

    def _shard(self, name: str, full: Tensor) -> Tensor:
        shard = self._layout.shard(name, full)
        return shard.to(self._layout.weight(name).device, torch.float32, copy=self._sharded)

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros_like(self._layout.weight(name), dtype=torch.float32)


def progress_bar(trainer: Trainer, title: str, rows: int) -> tqdm:
    return tqdm(total=rows, desc=title, unit="row", disable=trainer.args.disable_tqdm or ranks.rank() > 0)


def _full(name: str, gradient: Tensor) -> Tensor:
    return gradient


def _with_progress(
    groups: list[Sequence[int]], progress: tqdm, *, split: bool = True
) -> Iterator[tuple[Sequence[int], bool]]:
    """This rank's groups of rows, and whether each counts. Unless they are `split`, every rank gets all."""
    own = ranks.split_with_padding(groups) if split else ((group, True) for group in groups)
    for each, step in zip(own, batched(groups, ranks.world_size() if split else 1), strict=True):
        yield each
        progress.update(sum(map(len, step)))
