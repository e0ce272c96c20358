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
from ..lm.tokenization import prompt_tokens, template_options
from .config import PPOConfig

Row = Mapping[str, Any]

PROMPT_COLUMNS = ("prompt", "query", "input_ids")
_KEPT_COLUMNS = (*PROMPT_COLUMNS, "attention_mask", "label", "response")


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


def prompt_of(row: Row, tokenizer: Any) -> Any:
    """A row's prompt as rewards get it: text, or a list of messages."""
    if not isinstance(row, Mapping) or all(row.get(column) is None for column in PROMPT_COLUMNS):
        raise UsageError("it has no `prompt`, `query` or `input_ids`.")
    prompt = next((row[column] for column in ("prompt", "query") if row.get(column) is not None), None)
    if prompt is None:
        return tokenizer.decode(row["input_ids"], skip_special_tokens=True)
    is_chat = isinstance(prompt, list) and prompt and all(isinstance(m, Mapping) and "role" in m for m in prompt)
    if not (is_chat or isinstance(prompt, str)):
        raise UsageError(f"its prompt must be text or a list of messages; got {prompt!r:.60}.")
    return prompt


def query_of(row: Row, tokenizer: Any) -> Any:
    """The tokens that the policy continues."""
    if (tokens := row.get("input_ids")) is not None:
        mask = row.get("attention_mask")
        if mask is not None and len(mask) != len(tokens):
            raise UsageError(f"it has {len(tokens)} `input_ids`, and {len(mask)} values in its `attention_mask`.")
        return tokens if mask is None else torch.as_tensor(tokens)[torch.as_tensor(mask).bool()]
    if not isinstance(prompt := prompt_of(row, tokenizer), str) and not tokenizer.chat_template:
        raise UsageError("its prompt is a list of messages, and the tokenizer has no chat template.")
    return prompt_tokens(tokenizer, prompt, template_options(row), reasoning=True)
