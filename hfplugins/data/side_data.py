"""A dataset beside the training data, ready to be batched."""

import hashlib
import itertools
import json
import random
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed, seeded_rng
from ..lm.batching import batched
from ..lm.rows import Row

Batch = dict[str, Any]


class SideData:
    """Prepared rows with their collator. `position` counts the rows drawn so far, over all ranks."""

    def __init__(self, rows: list[Row], collate: Callable[[list[Row]], Batch], batch_size: int, seed: int) -> None:
        self.position = 0
        self.fits: Callable[[list[int]], bool] | None = None  # under packing, whether a micro-batch holds these lengths
        self.rows = rows
        self._collate = collate
        self._batch_size = batch_size
        self._seed = seed

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, count: int) -> list[Batch]:
        """This rank's next `count` micro-batches, from endless shuffled passes over the rows.

        Micro-batches go to the ranks round-robin, as the training data's are. Under packing each is filled, though
        not by drawing a row twice.
        """
        total, drawn, seen = count * ranks.world_size(), [], set[int]()
        for _ in range(total):
            drawn.append((self.position, group := self._next_rows(len(self) // total, seen)))
            self.position += len(group)
        return [self.collate(group, key=start) for start, group in ranks.split(drawn)]

    def _next_rows(self, most: int, seen: set[int]) -> list[int]:
        rows = (shuffled_index(len(self), position, self._seed) for position in itertools.count(self.position))
        seen.update(group := list(itertools.islice(rows, self._batch_size)))
        if self.fits is not None:
            lengths = [len(self.rows[index]["input_ids"]) for index in group]
            for index in itertools.islice(rows, max(0, most - len(group))):
                lengths.append(len(self.rows[index]["input_ids"]))
                if index in seen or not self.fits(lengths):
                    break
                group.append(index)
                seen.add(index)
        return group

    def groups(self, positions: range) -> list[Sequence[int]]:
        """The rows at these positions of the endless shuffled passes, by micro-batch."""
        return batched([shuffled_index(len(self), position, self._seed) for position in positions], self._batch_size)

    def batches(self) -> list[tuple[Batch, bool]]:
        """This rank's part of one pass in order. A batch marked False only keeps pace with the other ranks."""
        groups = batched(range(len(self)), self._batch_size)
        return [(self.collate(group), counts) for group, counts in ranks.split_with_padding(groups)]

    def collate(self, indices: Sequence[int], key: int = 0) -> Batch:
        with seeded_rng(derive_seed(self._seed, key, list(indices))):  # a collator may mask tokens at random
            return self._collate([_expanded(self.rows[index]) for index in indices])


def shuffled_index(length: int, position: int, *key: int) -> int:
    """The row at `position` of endless passes over `length` rows, each pass in an order of its own."""
    cycle, offset = divmod(position, length)
    return _order(length, derive_seed(*key, cycle))[offset]


@lru_cache(maxsize=8)
def _order(length: int, seed: int) -> Sequence[int]:
    return array("q", random.Random(seed).sample(range(length), length))


def digest_of(rows: Any, max_rows: int | None = None) -> str:
    """A fingerprint of side rows or probes, in their order, to save in a plugin's state for `check_unchanged`.

    It is of the rows as given and not of their tokens, since some chat templates write today's date.
    """
    digest = hashlib.blake2b(digest_size=16)
    with seeded_rng(0):  # a dataset's transform may draw at random
        for row in (rows[index] for index in itertools.islice(range(len(rows)), max_rows)):
            fields = (
                {key: value for key, value in row.items() if value is not None} if isinstance(row, Mapping) else row
            )
            digest.update(json.dumps(fields, sort_keys=True, default=_plain).encode())
    return digest.hexdigest()


def check_unchanged(name: str, saved: str | None, digest: str) -> None:
    """Refuse to resume with other rows than the checkpoint's. One without a digest is taken on trust."""
    if saved not in (None, digest):
        raise UsageError(
            f"`{name}` has changed since the checkpoint was saved, so the run would not go on as it began. Resume with "
            "the same rows in the same order, or start a new run."
        )


def _plain(value: Any) -> Any:
    """Never a `repr`, which may hold an address that differs from process to process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "tobytes") or isinstance(value, bytes):  # as an image has
        return hashlib.blake2b(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return vars(value) if is_dataclass(value) else type(value).__name__


def compact(row: Row) -> Row:
    """The row with its lists of whole numbers as arrays. A list takes up to ten times the memory."""
    row = dict(row)
    for key, value in row.items():
        if type(value) is list and set(map(type, value)) == {int}:
            with suppress(OverflowError):
                row[key] = array("i", value)
    return row


def _expanded(row: Row) -> Row:
    return {key: value.tolist() if isinstance(value, array) else value for key, value in row.items()}
