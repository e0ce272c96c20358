"""A sample of the training data, which may be tokenised, packed or streamed, and whether it is chats."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import datasets
import torch

from ..errors import UsageError
from ..isolation import seeded_rng
from .chat_format import ChatFormat
from .rows import Row

SAMPLED_ROWS = 1024
_MEDIA = {"image", "images", "audio", "video", "videos"}


def sample_rows(dataset: Any, *, media: bool = False) -> Iterator[Any] | None:
    """Rows from all over a dataset, or the first of a stream. None for a stream that reading would use up.

    Without `media`, columns that are slow to decode may be left out.
    """
    if dataset is None:
        return iter(())
    if isinstance(dataset, datasets.IterableDataset):
        return islice(dataset.take(SAMPLED_ROWS), SAMPLED_ROWS)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
        try:
            return iter(list(islice(copy.deepcopy(dataset), SAMPLED_ROWS)))
        except Exception:  # it holds a generator or a connection, or runs only in a loader's workers
            return None
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom" and not media:
        dataset = dataset.remove_columns(list(_MEDIA.intersection(dataset.column_names)))
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), SAMPLED_ROWS))
    return (dataset[index] for index in sorted(indices))


def trains_on_chats(dataset: Any, chat_format: ChatFormat, collate: Callable[[list[Any]], Any] | None = None) -> bool:
    """Whether any sampled row reaches the model through the chat template.

    Args:
        collate: The trainer's collator, for rows that only it turns into tokens.
    """
    if not chat_format.takes_strings:
        return False
    if (rows := sample_rows(dataset)) is None:
        raise UsageError(
            "Rows of strings take the form of the training data, which is a stream that cannot be read twice. Give "
            "them as `messages`, or make the training data a `datasets.IterableDataset`."
        )
    with seeded_rng(0):  # a transform or a collator may draw at random
        return any(_is_chat(row, chat_format, collate) for row in rows)


def tokens_of(row: Row) -> list[int] | None:
    """Those of a tokenised row, or of a preference pair's chosen side."""
    keys = ["input_ids"] if row.get("input_ids") is not None else ["prompt_ids", "chosen_ids"]
    parts = [torch.as_tensor(row[key]).flatten().tolist() for key in keys if row.get(key) is not None]
    return [token for part in parts for token in part] if parts else None


def _is_chat(row: Any, chat_format: ChatFormat, collate: Callable[[list[Any]], Any] | None) -> bool:
    fields = dict(row) if isinstance(row, Mapping) else {"text": row}
    tokens = tokens_of(fields)
    if tokens is None and collate is not None:
        with suppress(Exception):  # the trainer will say what is wrong, if it uses this collator at all
            tokens = tokens_of(collate([row]))
    if tokens is not None and chat_format.is_recognisable:  # these count, in whatever form the row began
        return chat_format.is_chat(tokens)
    return any(chat_format.is_chat(value) if isinstance(value, str) else _is_turns(value) for value in fields.values())


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)
