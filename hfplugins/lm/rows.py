"""The shapes of row that TRL trains on, brought to one spelling, and the prompt that each of them holds."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from datasets import Dataset
from transformers.utils import get_json_schema

from ..errors import UsageError
from ..messages import explained

Row = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | list[Row] | list[int]  # text, messages or tokens

IGNORE = -100
FORMATS = "`messages`; `conversations`; `prompt` and `completion`; `text`; or tokenised rows like the training data's"
PROMPT_FORMATS = (("prompt",), ("messages",), ("conversations",), ("text",), ("chosen", "rejected"), ("input_ids",))
MEDIA = ("image", "images", "audio", "video", "videos")
SYSTEM_ROLES = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # of a message, which may also hold it in its content
MAX_ROW_CHARACTERS = 1_000_000  # a tokenizer takes hundreds of bytes of memory for each
EXACT_READER = "hfplugins"  # the `builder_name` of a dataset whose nulls are all the file's own

CHAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_OPTIONS = ("tools", "chat_template_kwargs")
_MEDIA_PARTS = ("image_url", "input_image", "input_audio", *MEDIA)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "function_call": "assistant"}
_SHAREGPT_ROLES |= {"observation": "tool", "function_response": "tool", "bot": "assistant", "model": "assistant"}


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


def as_written(row: Any, dataset: Any) -> Any:
    """A row of `dataset` without the nulls with which Arrow gives each tool call the arguments of all the others."""
    if not isinstance(dataset, Dataset) or dataset.info.builder_name == EXACT_READER:
        return row
    padded = [key for key in (*CHAT_COLUMNS, "conversations", *_OPTIONS) if key in row and key in dataset.info.features]
    return {**row, **{key: _unpadded(row[key], dataset.info.features[key]) for key in padded}}


def standard_row(given: Mapping[str, Any], *, any_size: bool = False) -> Row:
    """The row without null fields, with ShareGPT's turns as `messages`, and with a `system` column in its chat.

    An error's message goes on from "Row 3 cannot be used: ".
    """
    row = {key: value for key, value in given.items() if value is not None}
    if not any_size:
        _check_size(row)
    if "conversations" in row and row.keys().isdisjoint(("messages", "completion", "chosen")):
        row["messages"] = row.pop("conversations")
    for key in CHAT_COLUMNS:
        value = row[key].tolist() if hasattr(row.get(key), "tolist") else row.get(key)  # as pandas gives a list
        if isinstance(value, list | tuple):
            row[key] = list(map(standard_message, value))
    for key in _OPTIONS:
        if isinstance(row.get(key), str):
            with explained(f"its `{key}` is not JSON", ValueError):
                row[key] = json.loads(row[key] or "null")
    system = row.pop(next((key for key in row if str(key).strip().lower() == "system"), "system"), None)
    return _with_system(row | {"system": system}) if isinstance(system, str) and system.strip() else row


def standard_message(given: Any) -> Row:
    """A message with a `role` and no null field. ShareGPT's names for the roles mean nothing to a chat template."""
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    if "from" in message or message.get("role") in ("human", "gpt"):
        role = str(message.pop("from", message.get("role")))
        message["role"] = _SHAREGPT_ROLES.get(role, role)
        message |= {"content": message.pop("value")} if "value" in message else {}
        if role == "function_call":
            with explained("the value of a `function_call` is not JSON", ValueError, TypeError, KeyError):
                calls = json.loads(message.pop("content"))
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    message = _without_openai_spellings(message)
    if not isinstance(message.get("role"), str) or not has_content(message):
        raise UsageError(f"a message needs a `role` and a `content`; got {given!r:.80}.")
    return message


def has_content(message: Mapping[str, Any]) -> bool:
    others = ("tool_calls", "function_call", "refusal", *REASONING_FIELDS)
    return message.get("content", message.get("value")) is not None or any(map(message.get, others))


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """The options for the chat template that a standard row carries: its `tools` and `chat_template_kwargs`."""
    if not isinstance(options := row.get("chat_template_kwargs") or {}, Mapping):
        raise UsageError(f"its `chat_template_kwargs` must be a mapping; got {options!r:.80}.")
    tools = [get_json_schema(tool) if callable(tool) else tool for tool in row.get("tools") or ()]
    own = {key: value for key, value in options.items() if value is not None and key != "add_generation_prompt"}
    return {"tools": tools, **own} if tools else own  # given an empty list, Llama still announces tools


def unread_columns(row: Row, text: str) -> list[str]:
    """Which of `system` and `tools` a row of strings would lose. A rendered chat has them in its `text` already."""
    wanted = {"system": [str(row.get("system", "")).strip()], "tools": tool_names(row.get("tools"))}
    return [key for key, parts in wanted.items() if not all(part in text for part in parts)]


def tool_names(tools: Any) -> list[str]:
    names = (each.get("function", each).get("name") if isinstance(each, Mapping) else each for each in tools or ())
    return [getattr(name, "__name__", str(name)) for name in names]


def as_chat(row: Row) -> Row:
    """A standard row whose `prompt` and responses are strings, with each as a message."""
    roles = {"prompt": "user", "completion": "assistant", "chosen": "assistant", "rejected": "assistant"}
    strings = [key for key in roles if isinstance(row.get(key), str)]
    return _with_system(row | {key: [{"role": roles[key], "content": row[key]}] for key in strings})


def split_prompt(row: Row) -> tuple[Prompt | None, Any]:
    """A standard row's prompt, or None if it has none, and the response that it came with, if any."""
    if "prompt" in row and not has_own_chat(row):
        return row["prompt"], row.get("completion", row.get("chosen"))
    if isinstance(messages := row.get("messages"), list):
        return split_response(messages)
    if {"chosen", "rejected"} <= row.keys():
        chosen, shared = row["chosen"], shared_length(row["chosen"], row["rejected"])
        if isinstance(chosen, str):  # two answers may begin with the same letters
            shared = max(chosen.rfind(" ", 0, shared), 0)
        return chosen[:shared] or None, chosen[shared:]
    return row.get("text") or ("input_ids" in row and prompt_ids(row)) or None, None


def has_own_chat(row: Mapping[str, Any]) -> bool:
    """Whether a row is its `messages`, beside which many datasets repeat the first request as a `prompt`."""
    is_chat = isinstance(messages := row.get("messages"), list) and all(isinstance(m, Mapping) for m in messages)
    has_response = any(row.get(key) is not None for key in ("completion", "chosen"))
    return is_chat and bool(messages) and isinstance(row.get("prompt"), str) and not has_response


def split_response(messages: list[Row]) -> tuple[list[Row], list[Row]]:
    """A chat before the assistant's closing messages, and those."""
    end = len(messages) - sum(1 for _ in takewhile(lambda each: each["role"] == "assistant", reversed(messages)))
    return messages[:end], messages[end:]


def prompt_ids(row: Row) -> list[int]:
    """The tokens of a tokenised row before its last response. All of them, if its labels or masks show none."""
    tokens = _as_list(row["input_ids"])
    mask, labels = _as_list(row.get("attention_mask", [1] * len(tokens))), _as_list(with_labels(row).get("labels"))
    if len(mask) != len(tokens):
        raise UsageError(f"it has {len(tokens)} `input_ids`, and {len(mask)} values in its `attention_mask`.")
    end = len(tokens)
    if isinstance(labels, list) and len(labels) == end:
        starts = [at for at in range(1, end) if labels[at] != IGNORE and labels[at - 1] == IGNORE and mask[at - 1]]
        end = max(starts, default=end)
    return [token for token, kept in zip(tokens[:end], mask, strict=False) if kept]


def with_labels(row: Row) -> Row:
    """Turn the response masks that TRL's tokenised rows may carry into labels."""
    masks = [row[key] for key in ("completion_mask", "assistant_masks") if key in row]
    if "labels" in row or "input_ids" not in row or not masks:
        return row
    return {**row, "labels": [t if all(keep) else IGNORE for t, *keep in zip(row["input_ids"], *masks, strict=True)]}


def content_text(message: Mapping[str, Any]) -> str:
    """The words of a message, whose `content` may be a list of parts."""
    content = message.get("content", "")
    return "".join(part.get("text") or "" for part in content) if is_parts(content) else str(content)


def is_parts(content: Any) -> bool:
    """Whether a message's content is typed parts, and not text or a tool's JSON."""
    kinds = ("text", "thinking", *_MEDIA_PARTS)
    return isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") in kinds for p in content)


def refuse_media(row: Row) -> None:
    """For the places that read a standard row's text alone."""
    contents = (
        message.get("content") for key in CHAT_COLUMNS if isinstance(row.get(key), list) for message in row[key]
    )
    kinds = (part["type"] for content in contents if is_parts(content) for part in content)
    if media := [key for key in MEDIA if row.get(key) not in (None, [], "")] + [k for k in kinds if k in _MEDIA_PARTS]:
        raise UsageError(f"its `{media[0]}` would be left out, since only text is read here.")


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the common prefix."""
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def _with_system(row: Row) -> Row:
    """Move `system` into the row's chats, unless they have a system message. A row of strings keeps it."""
    keys = ("messages", "prompt") if row.keys() & {"messages", "prompt"} else ("chosen", "rejected")
    if "system" not in row or not (chats := [key for key in keys if isinstance(row.get(key), list)]):
        return row
    row = dict(row)
    first = {"role": "system", "content": row.pop("system")}
    return row | {key: [first, *row[key]] for key in chats if not any(m["role"] in SYSTEM_ROLES for m in row[key][:1])}


def _without_openai_spellings(message: Row) -> Row:
    """No chat template reads a `function_call`, a `refusal`, or the parts of the Responses API."""
    if isinstance(call := message.get("function_call"), Mapping) and not message.get("tool_calls"):
        message = message | {"tool_calls": [{"type": "function", "function": call}]}
    if message.get("refusal") and not message.get("content"):
        message = message | {"content": message["refusal"]}
    if isinstance(content := message.get("content"), list):
        message = message | {"content": list(map(_as_text_part, content))}
    return {key: value for key, value in message.items() if key not in ("function_call", "refusal")}


def _as_text_part(part: Any) -> Any:
    is_text = isinstance(part, Mapping) and part.get("type") in ("input_text", "output_text", "refusal")
    return {"type": "text", "text": part.get("text") or part.get("refusal") or ""} if is_text else part


def _unpadded(value: Any, feature: Any) -> Any:
    if isinstance(feature, dict) and isinstance(value, dict):
        return {key: _unpadded(item, feature.get(key)) for key, item in value.items() if item is not None}
    inner = getattr(feature, "feature", None)
    return [_unpadded(item, inner) for item in value] if inner is not None and isinstance(value, list) else value


def _as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_size(row: Row) -> None:
    size, pending = 0, [row.get(key) for key in (*CHAT_COLUMNS, "conversations", "text", "tools")]
    while pending:
        if isinstance(value := pending.pop(), str):
            size += len(value)
        elif isinstance(value, Mapping | list):
            pending += value.values() if isinstance(value, Mapping) else value
    if size > MAX_ROW_CHARACTERS:
        raise UsageError(f"it has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}. Shorten or split it.")
