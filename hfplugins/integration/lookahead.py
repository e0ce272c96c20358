"""Passes under other weights for all of a step's micro-batches at once, so that the weights are swapped only once."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed import ranks
from .run import Run

Context = Callable[[], AbstractContextManager[None]]


class Lookahead:
    """Every rank must ask for the `result` of each micro-batch in turn."""

    def __init__(self, run: Run, compute: Callable[[Batch], Tensor]) -> None:
        self._run, self._compute = run, compute
        self._waiting: list[tuple[Batch, Tensor]] = []
        self._is_possible = True  # until the trainer changes a batch on its way to the loss

    def result(self, batch: Batch, within: Context) -> Tensor:
        later: list[Batch] = []
        if self._run.micro_batch == 0:
            self._waiting.clear()
            if self._is_possible and len(self._run.batches) > 1:
                first, *rest = map(self._copied, self._run.batches)
                later = rest if self._is_as_drawn(batch, first) else []
        elif self._is_possible and self._waiting:
            drawn, result = self._waiting.pop(0)
            if self._is_as_drawn(batch, drawn):
                return result
        with within():
            result = self._compute(batch)
            self._waiting = [(each, self._compute(each)) for each in later]
        return result

    def _copied(self, batch: Batch) -> Batch:
        moved = self._run.trainer._prepare_input(batch) if isinstance(batch, Mapping) else {}
        return {key: value.clone() if isinstance(value, Tensor) else value for key, value in moved.items()}

    def _is_as_drawn(self, batch: Batch, drawn: Batch) -> bool:
        is_same = batch.keys() == drawn.keys() and all(_equal(batch[key], drawn[key]) for key in drawn)
        self._is_possible = all(ranks.gather(is_same))
        return self._is_possible


def _equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, Tensor) and isinstance(second, Tensor) else first is second
