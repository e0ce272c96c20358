"""The dataset: the order of its rows, and each row's prompt."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch.utils.data import DataLoader, IterableDataset

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed
from ..lm.chat_template import processor_of
from ..lm.rows import (
    MEDIA,
    as_chat,
    as_written,
    has_own_chat,
    prompt_ids,
    refuse_media,
    split_prompt,
    standard_row,
    template_options,
    unread_columns,
)
from ..lm.tokenization import prompt_tokens
from .config import PPOConfig

Row = Mapping[str, Any]

_KEPT_COLUMNS = ("prompt", "query", "input_ids", "attention_mask", "label", "response")
_RESPONSES = ("messages", "conversations", "completion", "chosen", "rejected")


class Order:
    """This rank's batches of row numbers. Each iteration is a new shuffle, without its last partial batch.

    A shuffle follows from the seed and the epoch, so a position is all that resuming needs.
    """

    def __init__(self, rows: int, batch_size: int, seed: int) -> None:
        self.rows = rows
        self.epoch = 0
        self.taken = 0  # batches of this epoch
        self._batch_size = batch_size
        self._seed = seed
        self._resumes = False

    def __len__(self) -> int:
        return self.rows // (self._batch_size * ranks.world_size())

    def __iter__(self) -> Iterator[list[int]]:
        if self.taken and not (self._resumes and self.taken < len(self)):
            self.epoch, self.taken = self.epoch + 1, 0
        self._resumes = False
        for batch in self.batches(self.epoch)[self.taken :]:
            self.taken += 1
            yield batch.tolist()

    def batches(self, epoch: int) -> torch.Tensor:
        shuffled = torch.randperm(self.rows, generator=torch.Generator().manual_seed(derive_seed(self._seed, epoch)))
        whole = shuffled[: len(self) * ranks.world_size() * self._batch_size]
        return whole.view(len(self), ranks.world_size(), self._batch_size)[:, ranks.rank()]

    def resume(self, epoch: int, taken: int) -> None:
        """Make the next iteration the rest of that epoch."""
        self.epoch, self.taken, self._resumes = epoch, taken, True


def order_of(dataset: Any, config: PPOConfig) -> Order:
    """The order of a dataset that has rows enough for a step."""
    if isinstance(dataset, IterableDataset | dict | str) or not hasattr(dataset, "__len__"):
        raise UsageError(f"`dataset` must be a `Dataset` or a list of rows; got {type(dataset).__name__}.")
    order = Order(len(dataset), config.batch_size, config.seed)
    if len(order) == 0:
        raise UsageError(
            f"`dataset` has {len(dataset)} rows, and one step takes {config.batch_size * ranks.world_size()}. "
            "Lower `batch_size`, or repeat the rows."
        )
    return order


class Loader(DataLoader):
    """The trainer's `dataloader`: batches of the used columns, on its device. `rows` has all columns."""

    def __init__(self, rows: Any, config: PPOConfig, collate: Callable[..., Any] | None, device: torch.device) -> None:
        self.rows, self.order, self._device = rows, order_of(rows, config), device
        if config.remove_unused_columns and isinstance(rows, Dataset):
            used = [name for name in rows.column_names if name in (*_KEPT_COLUMNS, *config.token_input_padding)]
            rows = rows.select_columns(used or rows.column_names)
        # With a generator of its own, starting an epoch draws nothing from the one that sampling uses.
        super().__init__(rows, batch_sampler=self.order, collate_fn=collate, generator=torch.Generator())

    def __iter__(self) -> Any:
        return (send_to_device(batch, self._device) for batch in super().__iter__())


def row_at(dataset: Any, index: int) -> Row:
    if not isinstance(row := dataset[index], Mapping):
        raise UsageError(f"it is a {type(row).__name__}, and must be a mapping with a `prompt`.")
    return as_written(row, dataset)


def prompt_of(row: Row, tokenizer: Any) -> Any:
    """A row's prompt as rewards get it: text, or a list of messages."""
    prompt = _prompt_in(row)[0]
    return tokenizer.decode(prompt, skip_special_tokens=True) if _is_tokens(prompt) else prompt


def query_of(row: Row, tokenizer: Any) -> Any:
    """The tokens that the policy continues."""
    if row.get("input_ids") is not None:
        return prompt_ids({key: value for key, value in row.items() if value is not None})
    prompt, options = _prompt_in(row)
    if processor_of(tokenizer):  # beside a model that reads no images, such a column is for the rewards
        refuse_media({key: row.get(key) for key in MEDIA})
    return prompt_tokens(tokenizer, prompt, options, reasoning=True)


def options_of(row: Row) -> dict[str, Any]:
    """The row's `tools` and other options for a chat template."""
    return _prompt_in(row)[1]


def _prompt_in(given: Row) -> tuple[Any, dict[str, Any]]:
    """The prompt, and the row's options for the chat template. Other columns may hold anything."""
    if given.get("prompt") is None and given.get("query") is not None:
        given = {**given, "prompt": given["query"], "messages": None}
    if given.get("prompt") is not None and not has_own_chat(given):
        given = {key: value for key, value in given.items() if key not in _RESPONSES}
    elif given.get("input_ids") is not None:  # a script of 2024 cuts these from a longer `text`
        given = {key: value for key, value in given.items() if key not in ("text", *_RESPONSES)}
    refuse_media(row := standard_row({key: value for key, value in given.items() if key not in MEDIA}))
    if (prompt := split_prompt(row)[0]) is None:
        raise UsageError("it has no `prompt`, `query`, `messages`, `text` or `input_ids`.")
    if not (isinstance(prompt, str) or (isinstance(prompt, list) and prompt)):
        raise UsageError(f"its prompt must be text or a list of messages; got {prompt!r:.60}.")
    if isinstance(prompt, str) and unread_columns(row, prompt):
        prompt = as_chat(row | {"prompt": prompt, "messages": None})["prompt"]
    return prompt, template_options(row)


def _is_tokens(prompt: Any) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[0], int)
