"""Gradients of the trainer's loss with respect to the weights, taken without touching `.grad` or the engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial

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

Keep = Callable[[Shards], Shards]
"""From some full gradients to what is kept of them."""

_BUCKET = 2**23  # elements that share a collective, about as in DDP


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
            loss, own = self._differentiate(batch, names, self._averaged_shards if self._sharded else dict, weight)
            losses.append(loss)
            while own:
                name, part = own.popitem()
                found[name] = found[name].float() + part if name in found else part
        result = {name: found.pop(name) if name in found else self._zeros(name) for name in names}
        loss = ranks.all_reduce(torch.stack(losses).sum()) / ranks.world_size()
        return loss, result if self._sharded else _in_buckets(result, self._averaged_shards)

    def hand_over(self, batches: Sequence[Batch], weights: Sequence[float], take: Callable[[Shards], None]) -> Tensor:
        """As `mean`, but the shards go to `take`, a few at a time if they can, so that no second gradient is held."""
        may_repeat = self._losses.loss_scale() != 1  # after an overflow
        if may_repeat or (ranks.world_size() > 1 and not self._sharded):
            loss, gradient = self.mean(batches, weights)
            take(gradient)
            return loss

        def keep(bucket: Shards) -> Shards:
            take(self._averaged_shards(bucket) if self._sharded else bucket)
            return {}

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
        suits = by_row.applies() and by_row.calibrate(lambda batch: self._gradient(batch, names, dict))
        return by_row if all(ranks.gather(suits)) else None

    def _sum_batched(self, by_row: RowGradients, groups: list[Sequence[int]], progress: tqdm) -> Shards:
        device = self._losses.trainer.args.device
        sums = {name: torch.zeros(self._layout.shape(name), device=device) for name in by_row.names}
        for group, counts in _with_progress(groups, progress):
            for name, squares in by_row.squares(group).items():
                if counts:
                    sums[name] += squares.to(device)
        return _in_buckets(sums, self._summed_shards)

    def _sum_looped(self, data: SideData, groups: list[Sequence[int]], names: list[str], progress: tqdm) -> Shards:
        sums = {name: self._zeros(name) for name in names}
        # A rank that holds a shard of the sum sees every row, and keeps that shard of each gradient.
        for group, counts in _with_progress(groups, progress, split=not self._sharded):
            for name, shard in self._gradient(data.collate(group), names, self._shards).items():
                if counts:
                    sums[name].addcmul_(shard, shard)
        return sums if self._sharded or ranks.world_size() == 1 else _in_buckets(sums, self._summed_shards)

    def _gradient(self, batch: Batch, names: list[str], keep: Keep) -> Shards:
        return self._differentiate(batch, names, keep, 1.0)[1]

    def _differentiate(self, batch: Batch, names: list[str], keep: Keep, weight: float) -> tuple[Tensor, Shards]:
        """The loss, and what `keep` makes of the gradients of the weights in use, which are then let go."""
        zero = cache(lambda dtype, device: torch.zeros((), dtype=dtype, device=device))

        def attempt(scale: float) -> tuple[tuple[Tensor, Shards], list[Tensor]]:
            buckets = _Buckets(keep)

            def take(name: str, gradient: Tensor | None) -> Tensor | None:
                if gradient is None:
                    return None
                buckets.add(name, unscaled(gradient, scale))
                return zero(gradient.dtype, gradient.device).expand_as(gradient) if type(gradient) is Tensor else None

            with self._losses.probing(batch) as compute, self._layout.leaves(names) as leaves, ExitStack() as hooks:
                loss = compute() * weight
                for name, leaf in leaves:
                    hooks.enter_context(leaf.register_hook(partial(take, name)))
                torch.autograd.grad(loss * scale, [leaf for _, leaf in leaves], allow_unused=True)
                kept = buckets.flush()
            return (loss.detach().float(), kept), list(kept.values())

        return self._losses.without_overflow(attempt)

    def _averaged_shards(self, bucket: Shards) -> Shards:
        return self._summed_shards(bucket, divisor=ranks.world_size())

    def _summed_shards(self, bucket: Shards, divisor: int = 1) -> Shards:
        return self._shards(_summed(bucket, divisor), copy=len(bucket) > 1)  # safetensors refuses shared memory

    def _shards(self, bucket: Shards, copy: bool = False) -> Shards:
        layout, copy = self._layout, copy or self._sharded
        return {
            name: layout.shard(name, full).to(layout.weight(name).device, torch.float32, copy=copy)
            for name, full in bucket.items()
        }

    def _zeros(self, name: str) -> Tensor:
        return torch.zeros_like(self._layout.weight(name), dtype=torch.float32)


class _Buckets:
    """Gives tensors to `keep` several at a time, since a collective or a launch for each would be slow."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._bucket: Shards = {}
        self._kept: Shards = {}
        self._size = 0

    def add(self, name: str, full: Tensor) -> None:
        size = full.numel() if type(full) is Tensor else _BUCKET  # another kind cannot be joined
        device = next(iter(self._bucket.values()), full).device
        if name in self._bucket or self._size + size > _BUCKET or full.device != device:
            self.flush()
        self._bucket[name] = full
        self._size += size
        if self._size >= _BUCKET:
            self.flush()

    def flush(self) -> Shards:
        """Return all that was kept so far, summed by name."""
        bucket, self._bucket, self._size = self._bucket, {}, 0
        for name, part in self._keep(bucket).items() if bucket else ():
            self._kept[name] = self._kept[name] + part if name in self._kept else part
        return self._kept


def _in_buckets(tensors: Shards, keep: Keep) -> Shards:
    """It empties `tensors` as it goes."""
    buckets = _Buckets(keep)
    for name in list(tensors):
        buckets.add(name, tensors.pop(name))
    return buckets.flush()


def _summed(bucket: Shards, divisor: int = 1) -> Shards:
    """New fp32 tensors, summed over the ranks in one collective."""
    fulls = list(bucket.values())
    if len(fulls) == 1:
        total = fulls[0].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    else:
        total = torch.cat([full.reshape(-1) for full in fulls]).float()
    ranks.all_reduce(total)
    if divisor > 1:
        total /= divisor
    parts = total.split([full.numel() for full in fulls]) if len(fulls) > 1 else [total]
    return {name: part.view(full.shape) for (name, full), part in zip(bucket.items(), parts, strict=True)}


def progress_bar(trainer: Trainer, title: str, rows: int) -> tqdm:
    return tqdm(total=rows, desc=title, unit="row", disable=trainer.args.disable_tqdm or ranks.rank() > 0)


def _with_progress(
    groups: list[Sequence[int]], progress: tqdm, *, split: bool = True
) -> Iterator[tuple[Sequence[int], bool]]:
    """This rank's groups of rows, and whether each counts. Unless they are `split`, every rank gets all."""
    own = ranks.split_with_padding(groups) if split else ((group, True) for group in groups)
    for each, step in zip(own, batched(groups, ranks.world_size() if split else 1), strict=True):
        yield each
        progress.update(sum(map(len, step)))
