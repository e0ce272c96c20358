"""The order of a dataset's rows. It follows from the seed, so a position is all that resuming needs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch.utils.data import DataLoader, IterableDataset

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed
from .config import PPOConfig

PROMPT_COLUMNS = ("prompt", "query", "input_ids")
_KEPT_COLUMNS = ("input_ids", "attention_mask", "label", "query", "response")


class Order:
    """This rank's batches of row numbers. Each iteration is a new shuffle, without its last partial batch."""

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.rows = rows
        self.epoch = 0
        self.taken = 0  # batches of this epoch
        self._batch_size = batch_size
        self._seed = seed
        self._resumes = False

    def __len__(self) -> int:
        return self.rows // (self._batch_size * ranks.count())

    def __iter__(self) -> Iterator[list[int]]:
        if self.taken and not (self._resumes and self.taken < len(self)):
            self.epoch, self.taken = self.epoch + 1, 0
        self._resumes = False
        for batch in self.batches(self.epoch)[self.taken :]:
            self.taken += 1
            yield batch.tolist()

    def batches(self, epoch: int) -> torch.Tensor:
        shuffled = torch.randperm(self.rows, generator=torch.Generator().manual_seed(derive_seed(self._seed, epoch)))
        whole = shuffled[: len(self) * ranks.count() * self._batch_size]
        return whole.view(len(self), ranks.count(), self._batch_size)[:, ranks.index()]

    def resume(self, epoch: int, taken: int) -> None:
        """Make the next iteration the rest of that epoch."""
        self.epoch, self.taken, self._resumes = epoch, taken, True


class Loader(DataLoader):
    """Puts each batch on the trainer's device."""

    def __init__(self, dataset: Any, order: Order, collate: Callable[..., Any] | None, device: torch.device) -> None:
        # With a generator of its own, starting an epoch draws nothing from the one that sampling uses.
        super().__init__(dataset, batch_sampler=order, collate_fn=collate, generator=torch.Generator())
        self._device = device

    def __iter__(self) -> Any:
        return (send_to_device(batch, self._device) for batch in super().__iter__())


def order_of(dataset: Any, config: PPOConfig) -> Order:
    if isinstance(dataset, IterableDataset | dict | str) or not hasattr(dataset, "__len__"):
        raise UsageError(f"`dataset` must be a `Dataset` or a list of rows; got {type(dataset).__name__}.")
    order = Order(len(dataset), config.batch_size, config.seed)
    if len(order) == 0:
        raise UsageError(
            f"`dataset` has {len(dataset)} rows, and one step takes {config.batch_size * ranks.count()}. "
            "Lower `batch_size`, or repeat the rows."
        )
    return order


def used_columns(dataset: Any, config: PPOConfig) -> Any:
    if not (config.remove_unused_columns and isinstance(dataset, Dataset)):
        return dataset
    kept = {*_KEPT_COLUMNS, "prompt", *config.token_input_padding}
    return dataset.select_columns(columns) if (columns := [c for c in dataset.column_names if c in kept]) else dataset
