"""From a row to tokens. This is the only module that applies a chat template.

- A prompt to answer: `prompt_tokens`, or `generation_prompt` for its text.
- A row to train on: `tokenize_row`, whose labels cover the responses only.
- Any other chat: `render_chat`, and then `encode(..., add_special_tokens=False)`.
"""

import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

import torch

from ..errors import UsageError
from .reasoning import reasoning_off

Row = dict[str, Any]
Tokens = list[int]
Messages = Sequence[Mapping[str, Any]]

IGNORE = -100
FORMATS = "`messages`; `prompt` and `completion`; or tokenised rows like the training data's"
MAX_ROW_CHARACTERS = 1_000_000  # a tokenizer takes hundreds of bytes of memory for each
MAX_REWRITTEN_RESPONSES = 200  # in a chat that must be rendered once for each, at a cost that grows with their square
_SHORT_CHAT = 8  # responses, up to which that is the quickest way


def render_chat(tokenizer: Any, messages: Messages, **options: Any) -> str:
    """A chat as text. `options` are those of `apply_chat_template`, such as `add_generation_prompt` or `tools`."""
    return tokenizer.apply_chat_template(list(messages), **options | {"tokenize": False})


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """The options for `render_chat` that a row carries: its `tools` and `chat_template_kwargs`."""
    tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    return ({"tools": tools} if tools else {}) | (row.get("chat_template_kwargs") or {})


def generation_prompt(
    tokenizer: Any, messages: Messages, options: Mapping[str, Any] | None = None, *, reasoning: bool = False
) -> str:
    """A chat up to the model's turn. The template's reasoning is switched off, unless `options` say how to reason.

    With `reasoning`, the template's own default holds.
    """
    options = options or {} if reasoning else reasoning_off(tokenizer, options)
    return render_chat(tokenizer, messages, **{"add_generation_prompt": True, **options})


def prompt_tokens(
    tokenizer: Any, prompt: str | Messages, options: Mapping[str, Any] | None = None, *, reasoning: bool = False
) -> Tokens:
    """The tokens of a text as it is, or of a chat's `generation_prompt`."""
    if isinstance(prompt, str):
        return encode(tokenizer, prompt)
    text = generation_prompt(tokenizer, prompt, options, reasoning=reasoning)
    return encode(tokenizer, text, add_special_tokens=False)


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> Tokens:
    """The tokens of a text. One that starts with the BOS, as a rendered chat may, gets no second one."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=add_special_tokens and not has_bos, verbose=False)["input_ids"]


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


def check_size(row: Mapping[str, Any]) -> None:
    """Refuse a row with more text than `MAX_ROW_CHARACTERS`, before a tokenizer sees it."""
    size, pending = 0, [row.get(key) for key in ("messages", "prompt", "completion", "chosen", "rejected", "tools")]
    while pending:
        if isinstance(value := pending.pop(), str):
            size += len(value)
        elif isinstance(value, Mapping | list):
            pending += value.values() if isinstance(value, Mapping) else value
    if size > MAX_ROW_CHARACTERS:
        raise UsageError(f"it has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. Shorten or split it.")


def is_text(row: Row) -> bool:
    """Whether `tokenize_row` is for this row."""
    fields = {key for key, value in row.items() if value is not None}
    return "input_ids" not in fields and ("messages" in fields or {"prompt", "completion"} <= fields)


def as_chat(row: Row) -> Row:
    """A row whose `prompt` and responses are strings, with each as a message."""
    roles = {"prompt": "user", "completion": "assistant", "chosen": "assistant", "rejected": "assistant"}
    strings = [key for key in roles if isinstance(row.get(key), str)]
    return row | {key: [{"role": roles[key], "content": row[key]}] for key in strings}


def tokenize_row(row: Row, tokenizer: Any, encoder_decoder: bool = False, template: str | None = None) -> list[Row]:
    """`input_ids` and `labels` of a chat or prompt-completion row. A chat may need several rows.

    `template` stands in for the tokenizer's. An error's message goes on from "Row 3 cannot be used: ".
    """
    if row.get("label") is False:
        raise UsageError("its `label` marks the response as undesirable, and it would be learnt. Filter such rows out.")
    if media := [key for key in ("image", "images", "audio", "video", "videos") if row.get(key) not in (None, [])]:
        raise UsageError(f"its `{media[0]}` would be left out. Pass text, or rows that are processed already.")
    check_size(row)
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return [_tokenize_pair(prompt, completion, tokenizer, encoder_decoder)]
    turns = [prompt, completion] if prompt is not None and completion is not None else [[], row["messages"]]
    if not all(isinstance(part, list) and all(map(_is_message, part)) for part in turns):
        raise UsageError(
            "`prompt` and `completion` must both be strings or both be lists of messages, and a message needs a "
            "`role` and a `content`."
        )
    if encoder_decoder or not (template or tokenizer.chat_template):
        raise UsageError("this model has no chat template. Use rows with `prompt` and `completion` strings.")
    options = {"chat_template": template, **template_options(row)}

    def render(messages: Messages, **more: bool) -> Tokens:
        return encode(tokenizer, render_chat(tokenizer, messages, **options, **more), add_special_tokens=False)

    return _tokenize_chat(render, turns[0] + turns[1], len(turns[0]))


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


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping) or value.get("role") is None:
        return False
    return value.get("content") is not None or bool(value.get("tool_calls"))


def _tokenize_pair(prompt: str, completion: str, tokenizer: Any, encoder_decoder: bool) -> Row:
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


def _tokenize_chat(render: Callable[..., Tokens], messages: list[Any], first: int) -> list[Row]:
    """Find each assistant turn from `first` on by rendering the chat up to it, since few templates mark these turns.

    Some templates rewrite a turn once others follow it, as by dropping its reasoning. It then gets a row of its own.
    """
    turns = [turn for turn in range(max(first, 1), len(messages)) if messages[turn]["role"] == "assistant"]
    if len(turns) > _SHORT_CHAT and (row := _tokenize_long_chat(render, messages, turns)):
        return [row]
    if len(turns) > MAX_REWRITTEN_RESPONSES:
        raise UsageError(
            f"it has {len(turns)} responses. The limit is {MAX_REWRITTEN_RESPONSES} with this chat template, which "
            "renders a turn differently as the chat grows. Split the chat."
        )
    rows: list[Row] = []
    for turn in reversed(turns):
        ids, start = _last_response(render, messages[: turn + 1])
        if not rows or rows[-1]["input_ids"][: len(ids)] != ids:
            rows.append({"input_ids": ids, "labels": [IGNORE] * len(ids)})
        rows[-1]["labels"][start : len(ids)] = ids[start:]
    return rows[::-1] or [{"input_ids": [], "labels": []}]


def _tokenize_long_chat(render: Callable[..., Tokens], messages: list[Any], turns: list[int]) -> Row | None:
    """The same row in linear time: each turn is rendered after the chat's opening and the response before it alone.

    None unless the turns, put end to end, are the tokens of the whole chat.
    """
    ids, start = _last_response(render, messages[: turns[0] + 1])
    labels = [IGNORE] * start + ids[start:]
    opening = messages[: next(turn for turn in range(1, len(messages)) if messages[turn]["role"] == "assistant")]
    for previous, turn in pairwise(turns):
        try:
            before = render([*opening, messages[previous]])
            own, start = _last_response(render, opening + messages[previous : turn + 1])
        except Exception:  # a template may refuse the gap, as when it looks for the call that a tool's result answers
            return None
        if own[: len(before)] != before or start < len(before):
            return None
        ids += own[len(before) :]
        labels += [IGNORE] * (start - len(before)) + own[start:]
    return {"input_ids": ids, "labels": labels} if ids == render(messages[: turns[-1] + 1]) else None


def _last_response(render: Callable[..., Tokens], messages: list[Any]) -> tuple[Tokens, int]:
    """A chat's tokens, and the index at which its last message's own begin."""
    ids = render(messages)
    start = shared_length(render(messages[:-1], add_generation_prompt=True), ids)
    if start < len(render(messages[:-1])) - 1:  # the last token may merge with what follows
        raise UsageError(
            "the chat template renders a request differently once it is answered, so the response cannot be "
            "told from it. Pass tokenised rows with `labels`."
        )
    return ids, start


def _length(value: Any) -> int | None:
    sized = isinstance(value, list | tuple | array) or getattr(value, "ndim", 0) > 0
    return len(value) if sized else None
