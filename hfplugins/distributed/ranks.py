"""Collectives that are no-ops in a single process. Every rank must make the same calls in the same order."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import UsageError

K = TypeVar("K")
T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over the ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """The first rank's `value`."""
    return gather(value)[0]


def first(value: T) -> T | None:
    """The first of the ranks' values that is not empty."""
    return next(filter(None, gather(value)), None)


def concat(items: Iterable[T]) -> list[T]:
    """Every rank's items, in rank order."""
    return [item for own in gather(list(items)) for item in own]


def merge(items: Mapping[K, T]) -> dict[K, T]:
    """The union of every rank's mapping."""
    return dict(concat(items.items()))


def split(items: Sequence[T]) -> Sequence[T]:
    """This rank's items, round-robin."""
    return items[rank() :: world_size()]


def split_with_padding(items: Sequence[T]) -> Iterator[tuple[T, bool]]:
    """As `split`, with whether each item counts: a rank that runs out repeats one to keep pace with the rest."""
    for start in range(0, len(items), world_size()):
        left = len(items) - start
        yield items[start + rank() % left], rank() < left


def report(message: str) -> None:
    """Tell the user something, once. It is a warning because the default log level hides anything lower."""
    if rank() == 0:
        logging.getLogger("hfplugins").warning(message)


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every rank if the block, which must hold no collective, raises on one. The others would wait forever."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for process, message in enumerate(gather(None)):
        if message is not None:
            raise UsageError(f"Process {process} failed. {message}")
