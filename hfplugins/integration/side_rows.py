"""Preparing side data for one trainer: its tokenizer, its length limit and its collator."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from datasets import IterableDataset
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Trainer,
)

from ..compat import shifts_labels, with_new_columns
from ..data.side_data import Batch, SideData, compact
from ..distributed import ranks
from ..errors import UsageError
from ..lm.batching import pad_batch, position_limit
from ..lm.chat_checks import check_training_row
from ..lm.chat_format import ChatFormat
from ..lm.chat_template import processor_of
from ..lm.images import collate_with_images, has_images, image_rows
from ..lm.labelled_text import tokenize_for_encoder
from ..lm.rows import (
    FORMATS,
    Row,
    as_chat,
    as_written,
    check_dataset,
    refuse_media,
    standard_row,
    unread_columns,
    with_labels,
)
from ..lm.tokenization import count_labels, count_tokens, tokenize_row, truncate
from ..lm.training_data import is_tokenised, trains_on_chats
from ..messages import explained
from ..versions import require
from .limits import is_trl
from .losses import SupervisedBatch
from .templates import tokenizer_of
from .trainers import framework_of

Collate = Callable[[list[Row]], Batch]


def prepare(trainer: Trainer, dataset: Any, name: str, max_rows: int | None, seed: int) -> SideData:
    source = _Source(trainer, check_dataset(name, dataset), name, max_rows)
    kind = source.common_kind()
    limit = _length_limit(trainer, own_tokens=kind in ("supervised", "encoder"))
    if kind == "preference":
        rows, collate = _preferences(trainer, source), host_collator(trainer)
        given, cut = max(len(source), len(rows)), sum(count_tokens(row) > (limit or float("inf")) for row in rows)
    elif kind == "supervised" and processor_of(source.tokenizer) and any(source.map(has_images)):
        rows, collate = _with_images(trainer, source)
        given, cut = len(rows), 0
    else:
        rows, given, cut = _fitted(trainer, _tokenised(trainer, source, kind, limit), limit)
        collate = _collator(trainer, rows, name, kind)
    within = f" within the limit of {limit} tokens" if limit else ""
    if not rows:
        raise UsageError(f"No row of `{name}` has a response to learn from{within}.")
    if cut or len(rows) < given:
        ranks.report(
            f"`{name}`: of {given} rows, {cut} were cut short and {given - len(rows)} were dropped for having no "
            f"response{within}."
        )
    data = SideData(rows, collate, trainer._train_batch_size, seed)
    _try_collating(data, name)
    if limit and framework_of(trainer).packs() and all("input_ids" in row for row in rows):
        data.fits = _room_test(trainer, data, trainer._train_batch_size * limit)
    return data


def _room_test(trainer: Trainer, data: SideData, room: int) -> Callable[[list[int]], bool]:
    """Whether rows of some lengths make a batch of at most `room` tokens, padding included."""
    shortest = min(range(len(data)), key=lambda index: len(data.rows[index]["input_ids"]))
    lines, least_width = data.collate([shortest] * 2)["input_ids"].shape
    if lines == 1:  # the collator joins rows
        return lambda lengths: sum(lengths) <= room
    multiple = getattr(trainer.data_collator, "pad_to_multiple_of", None) or 1
    multiple = 1 if least_width % multiple else multiple  # where the rows are not the trainer's collator's to pad
    return lambda lengths: len(lengths) * max(least_width, math.ceil(max(lengths) / multiple) * multiple) <= room


def host_collator(trainer: Trainer) -> Collate:
    return trainer._get_collator_with_removed_columns(trainer.data_collator, description="side data")


class _Source:
    """The rows of a side dataset, read one at a time, as only their compact tokens are kept."""

    def __init__(self, trainer: Trainer, dataset: Any, name: str, max_rows: int | None) -> None:
        self.name, self.tokenizer = name, tokenizer_of(trainer)
        self._trainer, self._dataset, self._length = trainer, dataset, min(len(dataset), max_rows or len(dataset))
        self._text = getattr(trainer.args, "dataset_text_field", "text")
        self._format = cache(lambda: ChatFormat(None if _is_encoder_decoder(trainer) else self.tokenizer))
        self._on_chats = cache(
            lambda: any(ranks.gather(trains_on_chats(trainer.train_dataset, self._format(), trainer.data_collator)))
        )
        self._host_tokenises = cache(lambda: not is_trl(trainer) and not is_tokenised(trainer.train_dataset))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        for index in range(self._length):
            if not isinstance(row := self._dataset[index], Mapping):
                raise UsageError(
                    f"Row {index} of `{self.name}` is a {type(row).__name__}. Rows are dicts of {FORMATS}."
                )
            yield dict(row)

    def map(self, function: Callable[[Row], Any]) -> Iterator[Any]:
        """`function` of each standard row, in the form of the training data. An error names its row."""
        for index, given in enumerate(self):
            with explained(f"Row {index} of `{self.name}` cannot be used", UsageError):
                row = standard_row(as_written(given, self._dataset))
                result = function(self._like_training_data(row | {"text": row.get(self._text, row.get("text"))}))
            yield result

    def common_kind(self) -> str:
        kind, fields = "", list[str]()
        for index, row in enumerate(self):
            if index == 0:
                kind, fields = self._kind(row), _fields(row)
            elif self._kind(row) != kind:
                raise UsageError(
                    f"Row {index} of `{self.name}` has the fields {_fields(row)}, and row 0 has {fields}. "
                    f"All rows need one format: {FORMATS}."
                )
        if kind != "host" and self.tokenizer is None:
            raise UsageError(f"`{self.name}` holds text and the trainer has no tokenizer. Pass `processing_class`.")
        return kind

    def _kind(self, row: Row) -> str:
        """Who tokenises the row: TRL, we for a model that generates or for one that does not, or the "host"."""
        trainer, fields = self._trainer, set(_fields(row))
        if is_trl(trainer, "DPOTrainer", "RewardTrainer", "KTOTrainer") and {"chosen", "rejected"} <= fields:
            return "preference"
        if is_trl(trainer, "KTOTrainer") and {"prompt", "completion", "label"} <= fields:
            return "preference"
        if "input_ids" in fields:
            return "host"
        if fields & {"messages", "conversations"} or {"prompt", "completion"} <= fields:
            return "supervised"
        if not any(isinstance(value, str) for value in row.values()) or self._host_tokenises():
            return "host"
        if _generates(trainer):
            return "supervised" if fields & {self._text, "text"} else "host"
        return "host" if is_trl(trainer) else "encoder"

    def _like_training_data(self, row: Row) -> Row:
        """Rows of strings become chats if the training data is chats, unless they are in the chat template already."""
        responses = [row[key] for key in ("completion", "chosen", "rejected") if key in row]
        prompt, chat_format = row.get("prompt", ""), self._format()
        image_token = getattr(processor_of(self.tokenizer), "image_token", None) if has_images(row) else None
        if ("messages" in row and not prompt) or (image_token and str(image_token) in prompt):
            return row
        if not (responses and chat_format.has_template and all(isinstance(text, str) for text in (prompt, *responses))):
            return row
        if not unread_columns(row, prompt) and (chat_format.is_chat(prompt + responses[0]) or not self._on_chats()):
            return row
        if not prompt:
            raise UsageError(
                "it has no `prompt`, and the training data is chats, which need the request apart from the response. "
                "Give it one, or give the row as messages."
            )
        # A blank completion is dropped later, where a chat would teach the model to say nothing.
        return as_chat(row) if row.get("completion", "-").strip() else {"prompt": prompt, "completion": ""}


def _fields(row: Mapping[str, Any]) -> list[str]:
    return [key for key, value in row.items() if value is not None]


def _generates(trainer: Trainer) -> bool:
    return getattr(trainer.model, "can_generate", lambda: True)()


def _is_encoder_decoder(trainer: Trainer) -> bool:
    return getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)


def _tokenised(trainer: Trainer, source: _Source, kind: str, limit: int | None) -> Iterator[Row]:
    if kind == "host":
        yield from map(with_labels, source)
    elif kind == "encoder":
        masked = getattr(trainer.data_collator, "mlm", False)
        yield from source.map(partial(tokenize_for_encoder, source.tokenizer, trainer.model, limit, masked))
    elif not _generates(trainer):
        wanted = "preference pairs" if is_trl(trainer) else "texts with a `label`, or rows like the training data's"
        raise UsageError(
            f"`{source.name}` holds requests and responses, and this model does not generate text. Pass {wanted}."
        )
    else:
        template = getattr(trainer, "chat_template", None)  # SFT may train with a variant of the tokenizer's
        made = 0
        for rows in source.map(lambda row: tokenize_row(row, source.tokenizer, _is_encoder_decoder(trainer), template)):
            made += len(rows)
            yield from rows
        if made > len(source):
            ranks.report(
                f"`{source.name}`: the chat template rewrites earlier turns, so {len(source)} chats became {made} rows."
            )


def _preferences(trainer: Trainer, source: _Source) -> list[Row]:
    """Rows that the trainer's own loss takes, tokenised as its training data is."""
    if not hasattr(trainer, "_prepare_dataset"):
        require("Side data of preferences for KTOTrainer")
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        raise UsageError(
            f"`{source.name}` holds preferences, for which `precompute_ref_log_probs` leaves no reference model. "
            "Turn that off, or pass chat or prompt-completion rows."
        )

    def checked(row: Row) -> Row:
        # TRL tells text from messages by any one such column, and which one differs from process to process.
        unread = ("text", "messages", *["completion"] * ("chosen" in row))
        refuse_media(row := {key: value for key, value in row.items() if key not in unread})
        if row.get("tools") and hasattr(trainer.args, "tools"):  # an older DPO offers all rows those of its config
            require("Side data of preferences with `tools`")
        check_training_row(source.tokenizer, row)
        return {"tools": None, "chat_template_kwargs": {}} | row

    # As a stream, since an Arrow table would give each tool call the arguments of all the others.
    rows = IterableDataset.from_generator(partial(iter, list(source.map(checked))))
    return list(map(compact, trainer._prepare_dataset(rows, trainer.processing_class, trainer.args, source.name)))


def _length_limit(trainer: Trainer, own_tokens: bool) -> int | None:
    limits = [framework_of(trainer).length_limit()]
    if own_tokens and hasattr(config := getattr(trainer.model, "config", None), "get_text_config"):
        limits.append(position_limit(config))
    return min(filter(None, limits), default=None)


def _fitted(trainer: Trainer, rows: Iterable[Row], limit: int | None) -> tuple[list[Row], int, int]:
    """The rows that have a response within the limit, how many were given, and how many of those kept were cut."""
    keep_end = getattr(trainer.args, "truncation_mode", None) == "keep_end"
    kept, given, cut, shifted = [], 0, 0, shifts_labels(trainer)
    for row in rows:
        given += 1
        too_long = limit is not None and len(row.get("input_ids", ())) > limit
        if limit is not None and too_long:
            row = truncate(row, limit, keep_end, labels_too=not _is_encoder_decoder(trainer))
        if count_labels(row, shifted) != 0:
            cut += row.pop("was_cut", False) or too_long
            kept.append(compact(row))
    return kept, given, cut


def _collator(trainer: Trainer, rows: list[Row], name: str, kind: str) -> Collate:
    collator = trainer.data_collator
    labelled = all("input_ids" in row and "labels" in row for row in rows)
    tokenizer = tokenizer_of(trainer)
    pad = partial(pad_batch, pad_id=getattr(tokenizer, "pad_token_id", None) or 0)
    if kind == "encoder" and labelled:  # the script's own collator may expect rows that are padded already
        return lambda group: dict(DataCollatorWithPadding(tokenizer)(group))
    if _has_own_kind_of_loss(trainer):
        if labelled and _generates(trainer):
            return lambda group: SupervisedBatch(pad(group))
        if not all("chosen_ids" in row or "completion_ids" in row for row in map(with_new_columns, rows)):
            raise UsageError(
                f"{type(trainer).__name__} cannot take a loss on `{name}`, whose rows have the fields "
                f"{_fields(rows[0])}. It needs `messages`; `prompt` and `completion`; `input_ids` and `labels`; or, "
                "for DPO, KTO and reward models, their own preference rows."
            )
    keeps_labels = isinstance(collator, DataCollatorForSeq2Seq | DataCollatorWithFlattening) or (
        type(collator).__module__.startswith("trl.") and type(collator).__name__ == "DataCollatorForLanguageModeling"
    )
    overwrites_labels = isinstance(collator, DataCollatorForLanguageModeling) and not collator.mlm
    takes_images = type(collator).__name__ == "DataCollatorForVisionLanguageModeling"
    is_unfit = overwrites_labels or takes_images or not framework_of(trainer).collates_plain_rows()
    if (kind == "supervised" and not keeps_labels) or (labelled and is_unfit):
        return pad
    return host_collator(trainer)


def _with_images(trainer: Trainer, source: _Source) -> tuple[list[Row], Collate]:
    """They are never cut, which could part an image from its tokens."""
    by_response = partial(image_rows, source.tokenizer, getattr(trainer, "chat_template", None))
    rows = [row for own in source.map(by_response) for row in own]
    collate = partial(collate_with_images, source.tokenizer)
    return rows, (lambda group: SupervisedBatch(collate(group))) if _has_own_kind_of_loss(trainer) else collate


def _has_own_kind_of_loss(trainer: Trainer) -> bool:
    return is_trl(trainer) and not is_trl(trainer, "SFTTrainer")


def _try_collating(data: SideData, name: str) -> None:
    """Fail now and not hours into the run. Rows with other fields than the first are the likeliest to fail."""
    samples = {tuple(row): index for index, row in reversed(list(enumerate(data.rows)))}
    for index in samples.values():
        try:
            if not data.collate(sorted({0, index, len(data) - 1})):
                raise ValueError("no field is one that the model takes")
        except Exception as error:
            raise UsageError(
                f"The trainer's collator cannot batch `{name}`, whose row {index} has the fields "
                f"{_fields(data.rows[index])} ({type(error).__name__}: {error}). It needs rows of {FORMATS}."
            ) from error
