"""Preparing side data for one trainer: its tokenizer, its length limit and its collator."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from datasets import Dataset
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorWithFlattening, Trainer

from ..data.side_data import Batch, SideData, compact
from ..distributed import ranks
from ..errors import UsageError
from ..lm.batching import pad_batch
from ..lm.chat_format import ChatFormat
from ..lm.tokenization import (
    FORMATS,
    Row,
    as_chat,
    check_dataset,
    count_labels,
    count_tokens,
    is_text,
    tokenize_row,
    truncate,
    with_labels,
)
from ..lm.training_data import trains_on_chats
from .limits import is_trl
from .losses import SupervisedBatch

Collate = Callable[[list[Row]], Batch]


def prepare(trainer: Trainer, dataset: Any, name: str, max_rows: int | None, seed: int) -> SideData:
    check_dataset(name, dataset)
    indices = range(min(len(dataset), max_rows or len(dataset)))
    kind = _common_kind(trainer, (dataset[index] for index in indices), name)
    source: Iterable[Row] = (dataset[index] for index in indices)  # one at a time, as only compact rows are kept
    if kind != "host":
        source = _like_training_data(
            trainer, source, name, ("completion",) if kind == "text" else ("chosen", "rejected")
        )
    if kind == "text":
        source = _tokenised(trainer, source, name)
    if kind == "preference":
        rows, collate = _preferences(trainer, list(source), name), host_collator(trainer)
        given = len(indices)
        limit = trainer.args.max_length
        cut = sum(limit is not None and count_tokens(row) > limit for row in rows)
    else:
        limit = _length_limit(trainer, own_tokens=kind == "text")
        rows, given, cut = _fitted(trainer, (with_labels(dict(row)) for row in source), limit)
        collate = _collator(trainer, rows, name, own_tokens=kind == "text")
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
    return data


def _common_kind(trainer: Trainer, rows: Iterable[Any], name: str) -> str:
    kind, fields = "", list[str]()
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UsageError(f"Row {index} of `{name}` is a {type(row).__name__}. Rows are dicts of {FORMATS}.")
        if index == 0:
            kind, fields = _kind(trainer, dict(row)), _fields(row)
        elif _kind(trainer, dict(row)) != kind:
            raise UsageError(
                f"Row {index} of `{name}` has the fields {_fields(row)}, and row 0 has {fields}. "
                f"All rows need one format: {FORMATS}."
            )
    return kind


def _kind(trainer: Trainer, row: Row) -> str:
    if is_trl(trainer, "DPOTrainer", "RewardTrainer") and {"chosen", "rejected"} <= set(_fields(row)):
        return "preference"
    return "text" if is_text(row) else "host"


def _fields(row: Mapping[str, Any]) -> list[str]:
    return [key for key, value in row.items() if value is not None]


def tokenizer_of(trainer: Trainer) -> Any:
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    return getattr(processor, "tokenizer", processor)


def _like_training_data(trainer: Trainer, rows: Iterable[Row], name: str, responses: tuple[str, ...]) -> Iterator[Row]:
    """Rows of strings become chats if the training data is chats, unless they are in the chat template already."""
    chat_format = ChatFormat(None if _is_encoder_decoder(trainer) else tokenizer_of(trainer))
    on_chats = cache(
        lambda: any(ranks.gather(trains_on_chats(trainer.train_dataset, chat_format, trainer.data_collator)))
    )
    for index, row in enumerate(rows):
        prompt, texts = row.get("prompt") or "", [row.get(key) for key in responses]
        is_strings = all(isinstance(text, str) for text in (prompt, *texts))
        if not is_strings or chat_format.is_chat(prompt + row[responses[0]]) or not on_chats():
            yield row
        elif not prompt:
            raise UsageError(
                f"Row {index} of `{name}` has no `prompt`, and the training data is chats, which need the request "
                "apart from the response. Give it one, or give the row as messages."
            )
        elif responses == ("completion",) and not row["completion"].strip():
            yield row  # to be dropped, where a chat would teach the model to say nothing
        else:
            yield as_chat(dict(row))


def _tokenised(trainer: Trainer, rows: Iterable[Row], name: str) -> Iterator[Row]:
    if (tokenizer := tokenizer_of(trainer)) is None:
        raise UsageError(f"`{name}` holds text and the trainer has no tokenizer. Pass it as `processing_class`.")
    if not getattr(trainer.model, "can_generate", lambda: True)():
        raise UsageError(
            f"`{name}` holds requests and responses, and this model does not generate text. "
            "Pass tokenised rows like the training data's."
        )
    template = getattr(trainer, "chat_template", None)  # SFT may train with a variant of the tokenizer's
    chats = made = 0
    for index, row in enumerate(rows):
        try:
            tokenised = tokenize_row(row, tokenizer, _is_encoder_decoder(trainer), template)
        except Exception as error:  # a chat template may raise anything
            raise UsageError(f"Row {index} of `{name}` cannot be used: {error}") from error
        chats, made = chats + 1, made + len(tokenised)
        yield from tokenised
    if made > chats:
        ranks.report(f"`{name}`: the chat template rewrites earlier turns, so {chats} chats became {made} rows.")


def _preferences(trainer: Trainer, rows: list[Row], name: str) -> list[Row]:
    if getattr(trainer, "precompute_ref_logps", False):
        raise UsageError(
            f"`{name}` holds preference pairs, for which `precompute_ref_log_probs` leaves no reference model. "
            "Turn that off, or pass chat or prompt-completion rows."
        )
    # TRL tells text from messages by any one such column, and which one differs from process to process.
    rows = [{key: value for key, value in row.items() if key not in ("messages", "completion")} for row in rows]
    prepared = trainer._prepare_dataset(Dataset.from_list(rows), trainer.processing_class, trainer.args, name)
    return list(map(compact, prepared))


def _is_encoder_decoder(trainer: Trainer) -> bool:
    return getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)


def _length_limit(trainer: Trainer, own_tokens: bool) -> int | None:
    limits = [getattr(trainer.args, "max_length", None)]
    if own_tokens:
        limits.append(getattr(getattr(trainer.model, "config", None), "max_position_embeddings", None))
    return min(filter(None, limits), default=None)


def _fitted(trainer: Trainer, rows: Iterable[Row], limit: int | None) -> tuple[list[Row], int, int]:
    """The rows that have a response within the limit, how many were given, and how many of those kept were cut."""
    keep_end = getattr(trainer.args, "truncation_mode", None) == "keep_end"
    kept, given, cut = [], 0, 0
    for row in rows:
        given += 1
        too_long = limit is not None and len(row.get("input_ids", ())) > limit
        if limit is not None and too_long:
            row = truncate(row, limit, keep_end, labels_too=not _is_encoder_decoder(trainer))
        if count_labels(row, trainer._loss_shifts_labels) != 0:
            kept.append(compact(row))
            cut += too_long
    return kept, given, cut


def host_collator(trainer: Trainer) -> Collate:
    return trainer._get_collator_with_removed_columns(trainer.data_collator, description="side data")


def _collator(trainer: Trainer, rows: list[Row], name: str, own_tokens: bool) -> Collate:
    collator = trainer.data_collator
    labelled = all("input_ids" in row and "labels" in row for row in rows)
    tokenizer = tokenizer_of(trainer)
    pad = partial(pad_batch, pad_id=getattr(tokenizer, "pad_token_id", None) or 0)
    if is_trl(trainer) and not is_trl(trainer, "SFTTrainer"):
        if labelled:
            return lambda group: SupervisedBatch(pad(group))
        if not all("chosen_ids" in row for row in rows):
            raise UsageError(
                f"{type(trainer).__name__} cannot take a loss on `{name}`, whose rows have the fields "
                f"{_fields(rows[0])}. It needs `messages`; `prompt` and `completion`; `input_ids` and `labels`; or, "
                "for DPO, preference pairs."
            )
    keeps_labels = isinstance(collator, DataCollatorForSeq2Seq | DataCollatorWithFlattening) or (
        type(collator).__module__.startswith("trl.") and type(collator).__name__ == "DataCollatorForLanguageModeling"
    )
    overwrites_labels = isinstance(collator, DataCollatorForLanguageModeling) and not collator.mlm
    if (own_tokens and not keeps_labels) or (labelled and overwrites_labels):
        return pad
    return host_collator(trainer)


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
