"""The rows of a collated batch, padded or packed: reading them, and leaving some out of the loss."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import cycle, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Trainer

from ..compat import joined_batch
from ..data.side_data import Batch
from ..errors import UsageError
from ..lm.rows import IGNORE
from ..lm.tokenization import Tokens
from ..lm.training_data import SAMPLED_ROWS, sample_rows
from .losses import Weightless
from .side_rows import host_collator

Span = tuple[int, slice]  # a line of the batch, and positions in it


class DrawnRow(NamedTuple):
    """One sequence. Of a preference pair it is the chosen one."""

    line: int
    start: int
    tokens: Tokens
    taught: list[bool]  # for each token, whether the loss makes it likelier


def sampled_batches(trainer: Trainer, most: int = SAMPLED_ROWS) -> Iterator[Batch]:
    """Single rows of the training data, collated. There are none if only the trainer's own loader can read it."""
    collate = host_collator(trainer)
    with suppress(Exception):  # a subclass may load its batches in another way
        for row in sample_rows(trainer.train_dataset, most, media=True) or ():
            yield collate([row])


def read_rows(batch: Any) -> list[DrawnRow]:
    """There are none in a batch that is not a causal model's tokens, such as GRPO's prompts."""
    batch = joined_batch(batch) or batch if isinstance(batch, Mapping) else {}
    tokens = batch.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or (scored := _scored(batch)).shape != tokens.shape:
        return []
    lines = len(tokens) // 2 if _holds_pairs(batch) else len(tokens)
    wanted = batch["label"].tolist() if "label" in batch and "completion_mask" in batch else [True] * lines  # KTO's
    mask, rows = batch.get("attention_mask"), []
    for line, begins in enumerate(sequence_begins(batch, *tokens.shape)[:lines]):
        own, marks = tokens[line].tolist(), scored[line].tolist()
        end = int(mask[line].ne(0).cumsum(0).argmax()) + 1 if mask is not None and mask.ndim == 2 else len(own)
        for start, stop in pairwise([*begins[:end].nonzero()[:, 0].tolist(), end]):
            if any(taught := marks[start:stop]):  # or it is padding
                rows.append(DrawnRow(line, start, own[start:stop], taught if wanted[line] else [False] * len(taught)))
    return rows


def without(batch: Batch, spans: Sequence[Span]) -> Batch:
    """A batch of the same shape, since ranks gather its figures, whose loss has no gradient from those tokens."""
    if not spans:
        return batch
    if (joined := joined_batch(batch)) is not None:
        return _replaced(batch, {line for line, _ in spans}, len(joined["input_ids"]))
    dropped = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for line, positions in spans:
        dropped[line, positions] = True
    if "completion_mask" in batch and not _has_labels(batch):
        lines = dropped.any(1, keepdim=True)
        lines = lines | lines.roll(len(lines) // 2, 0) if _holds_pairs(batch) else lines
        if lines.all():
            return Weightless(batch)
        return {**batch, "completion_mask": batch["completion_mask"].masked_fill(lines, 0)}
    if not _has_labels(batch):
        raise UsageError(f"its batches have no `labels` by which to leave a row out; they hold {', '.join(batch)}.")
    scored = F.pad(_scored(batch)[:, 1:], (1, 0))
    if is_empty := not (scored & ~dropped).any():  # then one label stays, since a mean of none is NaN
        dropped[tuple(scored.nonzero()[0])] = False
    masks = {"labels": dropped, "shift_labels": F.pad(dropped, (-1, 1))}
    changed = {**batch, **{key: batch[key].masked_fill(mask, IGNORE) for key, mask in masks.items() if key in batch}}
    return Weightless(changed) if is_empty else changed


def sequence_begins(batch: Batch, lines: int, width: int) -> Tensor:
    """True at the first token of each line, of each sequence packed into it, and after padding on the left."""
    begins = torch.zeros(lines, width, dtype=torch.bool)
    begins[:, 0] = True
    if (positions := batch.get("position_ids")) is not None and positions.ndim == 2:
        begins[:, 1 : positions.size(1)] |= (positions.diff() <= 0).cpu()
    if (mask := batch.get("attention_mask")) is not None and mask.ndim == 2:
        begins[:, 1 : mask.size(1)] |= (mask.long().diff() > 0).cpu()
    return begins


def _replaced(batch: Batch, dropped: set[int], lines: int) -> Batch:
    """Other rows stand in for those lines, where the loss may divide by the length of a response that was masked."""
    if not (kept := [line for line in range(lines) if line not in dropped]):
        return Weightless(batch)
    others = cycle(kept)
    order = [next(others) if line in dropped else line for line in range(lines)]
    return {key: own[order] if isinstance(own, Tensor) else [own[at] for at in order] for key, own in batch.items()}


def _has_labels(batch: Batch) -> bool:
    return "labels" in batch or "shift_labels" in batch


def _holds_pairs(batch: Batch) -> bool:
    """As DPO's does: the chosen rows, and then the rejected ones."""
    return "completion_mask" in batch and "label" not in batch and not _has_labels(batch)


def _scored(batch: Batch) -> Tensor:
    """True at the tokens that the loss is taken on. If the batch does not say, that may be any."""
    if "shift_labels" in batch:
        return F.pad(batch["shift_labels"] != IGNORE, (1, -1))
    if "labels" in batch:
        return torch.as_tensor(batch["labels"]) != IGNORE
    return batch.get("completion_mask", torch.ones_like(batch["input_ids"])) != 0
