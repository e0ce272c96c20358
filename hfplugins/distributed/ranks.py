"""Collectives that are no-ops in a single process. Every rank must make the same calls in the same order."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import UsageError

T = TypeVar("T")

logger = logging.getLogger("hfplugins")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def barrier() -> None:
    if count() > 1:
        dist.barrier()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Sum `tensor` over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def dealt(items: Sequence[T], hands: int = 0) -> Iterator[tuple[T, bool]]:
    """This rank's items, and whether each counts: a rank that runs out repeats one to keep pace with the rest."""
    hands = hands or count()
    hand = index() % hands
    for deal in groups(items, hands):
        yield deal[hand % len(deal)], hand < len(deal)


def report(message: str) -> None:
    """Tell the user something, once. It is a warning because the default log level hides anything lower."""
    if index() == 0:
        logger.warning(message)


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every rank if the block, which must hold no collective, raises on one. The others would wait forever."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(gather(None)):
        if message is not None:
            raise UsageError(f"Process {rank} failed. {message}")
