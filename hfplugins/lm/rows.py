"""Turning rows of side data into token ids whose labels cover the responses only."""

import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..errors import UsageError

Row = dict[str, Any]
IGNORE = -100
FORMATS = "`messages`; `prompt` and `completion`; or tokenised rows like the training data's"


def check_dataset(name: str, dataset: Any) -> Any:
    """Return `dataset` if it is a non-empty list or `Dataset` of rows."""
    if isinstance(dataset, str | Mapping) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        hint = "Choose one split." if isinstance(dataset, Mapping) else "Load or collect its rows first."
        raise UsageError(f"`{name}` must be a list of rows or a `Dataset`; got {type(dataset).__name__}. {hint}")
    if hasattr(dataset, "iloc"):
        raise UsageError(f"`{name}` is a pandas table. Pass `Dataset.from_pandas({name})`.")
    if len(dataset) == 0:
        raise UsageError(f"`{name}` is empty. It needs rows of {FORMATS}.")
    return dataset


def is_text(row: Row) -> bool:
    fields = {key for key, value in row.items() if value is not None}
    return "input_ids" not in fields and ("messages" in fields or {"prompt", "completion"} <= fields)


def as_chat(row: Row) -> Row:
    """A row whose `prompt` and responses are strings, with each as a message."""
    roles = {"prompt": "user", "completion": "assistant", "chosen": "assistant", "rejected": "assistant"}
    strings = [key for key in roles if isinstance(row.get(key), str)]
    return row | {key: [{"role": roles[key], "content": row[key]}] for key in strings}


def encode(tokenizer: Any, text: str) -> list[int]:
    """The tokens of a text that opens a sequence. One that a chat template has rendered may have its BOS already."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=not has_bos)["input_ids"]


def tokenise(row: Row, tokenizer: Any, encoder_decoder: bool, template: str | None = None) -> list[Row]:
    """`input_ids` and `labels` of a chat or prompt-completion row. A chat may need several rows."""
    if row.get("label") is False:
        raise UsageError("its `label` marks the response as undesirable, and it would be learnt. Filter such rows out.")
    if media := [key for key in ("image", "images", "audio", "video", "videos") if row.get(key) not in (None, [])]:
        raise UsageError(f"its `{media[0]}` would be left out. Pass text, or rows that are processed already.")
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return [_tokenise_pair(prompt, completion, tokenizer, encoder_decoder)]
    turns = [prompt, completion] if prompt is not None and completion is not None else [[], row["messages"]]
    if not all(isinstance(part, list) and all(map(_is_message, part)) for part in turns):
        raise UsageError(
            "`prompt` and `completion` must both be strings or both be lists of messages, and a message needs a "
            "`role` and a `content`."
        )
    if encoder_decoder or not (template or tokenizer.chat_template):
        raise UsageError("this model has no chat template. Use rows with `prompt` and `completion` strings.")
    return _tokenise_chat(turns[0] + turns[1], len(turns[0]), tokenizer, template, row)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or value.get("role") is None:
        return False
    return value.get("content") is not None or bool(value.get("tool_calls"))


def _tokenise_pair(prompt: str, completion: str, tokenizer: Any, encoder_decoder: bool) -> Row:
    prompt_ids = encode(tokenizer, prompt)
    if not completion.strip():
        return {"input_ids": prompt_ids, "labels": [IGNORE] * len(prompt_ids)}
    if encoder_decoder:
        return {"input_ids": prompt_ids, "labels": tokenizer(text_target=completion)["input_ids"]}
    ids = encode(tokenizer, prompt + completion)
    if tokenizer.eos_token_id is not None and not completion.rstrip().endswith(tokenizer.eos_token):
        ids = [*ids, tokenizer.eos_token_id]
    start = shared_length(prompt_ids, ids)
    return {"input_ids": ids, "labels": [IGNORE] * start + ids[start:]}


def _tokenise_chat(messages: list[Any], first: int, tokenizer: Any, template: str | None, row: Row) -> list[Row]:
    """Find each assistant turn from `first` on by rendering the chat up to it, since few templates mark these turns.

    Some templates rewrite a turn once others follow it, as by dropping its reasoning. It then gets a row of its own.
    """
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    options = {"tools": tools or None, "chat_template": template, **(row.get("chat_template_kwargs") or {})}

    def render(count: int, **more: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], return_dict=True, **options, **more)["input_ids"]

    rows: list[Row] = []
    for turn in reversed(range(max(first, 1), len(messages))):
        if messages[turn]["role"] != "assistant":
            continue
        ids = render(turn + 1)
        start = shared_length(render(turn, add_generation_prompt=True), ids)
        if start < len(render(turn)) - 1:  # the last token may merge with what follows
            raise UsageError(
                "the chat template renders a request differently once it is answered, so the response cannot be "
                "told from it. Pass tokenised rows with `labels`."
            )
        if not rows or rows[-1]["input_ids"][: len(ids)] != ids:
            rows.append({"input_ids": ids, "labels": [IGNORE] * len(ids)})
        rows[-1]["labels"][start : len(ids)] = ids[start:]
    return rows[::-1] or [{"input_ids": [], "labels": []}]


def with_labels(row: Row) -> Row:
    """Turn the response masks that TRL's tokenised rows may carry into labels."""
    masks = [row[key] for key in ("completion_mask", "assistant_masks") if key in row]
    if "labels" in row or "input_ids" not in row or not masks:
        return row
    return {**row, "labels": [t if all(keep) else IGNORE for t, *keep in zip(row["input_ids"], *masks, strict=True)]}


def truncate(row: Row, limit: int, keep_end: bool, labels_too: bool = True) -> Row:
    """Cut every per-token field to `limit` tokens."""
    cut = slice(-limit, None) if keep_end else slice(limit)
    length = len(row["input_ids"])
    per_token = {key for key, value in row.items() if _length(value) == length and (labels_too or key != "labels")}
    return {key: value[cut] if key in per_token else value for key, value in row.items()}


def count_tokens(row: Row) -> int:
    """The length of a tokenised row, or of the longer sequence of a preference pair."""
    longest = max(len(row.get(key, ())) for key in ("input_ids", "chosen_ids", "rejected_ids"))
    return len(row.get("prompt_ids", ())) + longest


def count_labels(row: Row, shifted: bool) -> int | None:
    """How many tokens of a row carry a loss. None if its labels are not one per token."""
    labels = row.get("labels")
    if not (length := _length(labels)):
        return length
    labels = torch.as_tensor(labels)
    return None if labels.is_floating_point() else int((labels[int(shifted) :] != IGNORE).sum())


def pad_batch(rows: Sequence[Row], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad on the right and keep the labels, which a language-modelling collator would overwrite."""

    def pad(sequences: Iterable[Sequence[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.as_tensor(s) for s in sequences], batch_first=True, padding_value=value)

    mask = pad((row.get("attention_mask", [1] * len(row["input_ids"])) for row in rows), 0)
    labels = pad((row["labels"] for row in rows), IGNORE)
    if any("attention_mask" in row for row in rows) and labels.shape == mask.shape:  # rows that came padded
        labels = labels.masked_fill(mask == 0, IGNORE)
    return {"input_ids": pad((row["input_ids"] for row in rows), pad_id), "attention_mask": mask, "labels": labels}


def _length(value: Any) -> int | None:
    sized = isinstance(value, list | tuple | array) or getattr(value, "ndim", 0) > 0
    return len(value) if sized else None


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
