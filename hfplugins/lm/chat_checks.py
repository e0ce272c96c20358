"""That all of a chat survives its template. Templates drop what they do not know, and raise nothing.

Each text, call and tool gets a mark of its own, and the marks are looked for in what the template renders. That is done
once for each shape of chat.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..errors import UsageError
from .chat_template import content_forms, marked_json, processor_of, prompt_and_response, render_as_written, render_chat
from .reasoning import SWITCHES, split_reasoning
from .rows import REASONING_FIELDS, Messages, Row, is_parts, split_response, template_options, unread_columns

_MOST_SHAPES = 10_000
_WAYS_OUT = {
    "tool": "Use a model or a template that knows tools, or remove the calls and `tools`.",
    "reasoning": "Use a model or a template that reasons, or remove the reasoning.",
}
_WAY_OUT = "Use another template, or change the row."

_passed: dict[tuple[Any, ...], list[str]] = {}


class _Piece(NamedTuple):
    turn: int | None  # None for the row's `tools`
    what: str


def check_chat(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> None:
    """Raise if a part of a prompt, or of a chat whose responses are each trained after their prompt, would be lost.

    The message goes on from "Row 3 cannot be used: ".
    """
    _check(tokenizer, messages, options, as_written=False)


def check_training_row(tokenizer: Any, row: Row, template: str | None = None) -> list[str]:
    """The same for the chats of a standard row, which TRL renders whole and as they are written.

    Returns what the template keeps in the last turn alone, as many do with reasoning. That is their design.
    """
    prompt, options = row.get("prompt", []), {"chat_template": template, **template_options(row)}
    responses = [row[key] for key in ("completion", "chosen", "rejected") if key in row]
    chats = [prompt + each for each in responses if isinstance(each, list) and isinstance(prompt, list)]
    if not responses and isinstance(row.get("messages"), list):
        chats = [row["messages"]]
    if not chats and "tools" in unread_columns(row, "".join(each for each in row.values() if isinstance(each, str))):
        raise UsageError("its `tools` would be left out, since it is text and no chat. Give it as messages.")
    return [what for chat in chats for what in _check(tokenizer, chat, options, as_written=True)]


def _check(tokenizer: Any, messages: Messages, options: Mapping[str, Any], *, as_written: bool) -> list[str]:
    if not (template := options.get("chat_template") or tokenizer.chat_template):
        raise UsageError("it is a chat, and this model has no chat template. Use `prompt` and `completion` strings.")
    marked = _Marked(messages, options)
    settings = {key: value for key, value in options.items() if key not in ("tools", "chat_template")}
    forms = [(each["role"], type(each.get("content")), _argument_types(each)) for each in messages]
    shape = str(template), bool(processor_of(tokenizer)), as_written, repr((settings, forms)), *marked.pieces.values()
    if shape not in _passed:
        if unread := [key for key in settings if _says_much(key, settings[key]) and key not in str(template)]:
            raise UsageError(f"the chat template does not read `{unread[0]}` of its `chat_template_kwargs`. Remove it.")
        pruned = _check_as_written(tokenizer, marked) if as_written else _check_by_turn(tokenizer, marked)
        if len(_passed) >= _MOST_SHAPES:
            _passed.clear()
        _passed[shape] = pruned
    return _passed[shape]


def _check_by_turn(tokenizer: Any, marked: "_Marked") -> list[str]:
    def up_to(turn: int) -> str:
        with suppress(UsageError):  # a template may want a request first
            return "".join(prompt_and_response(tokenizer, marked.messages[: turn + 1], marked.options))
        return ""

    context = split_response(marked.messages)[0]
    prompted = {"add_generation_prompt": True} if context else {}
    return marked.require_in(render_chat(tokenizer, context or marked.messages, **prompted, **marked.options), up_to)


def _check_as_written(tokenizer: Any, marked: "_Marked") -> list[str]:
    def up_to(turn: int) -> str:
        with suppress(UsageError):
            return render_as_written(tokenizer, marked.messages[: turn + 1], **marked.options)
        return ""

    render = partial(render_as_written, tokenizer, marked.messages, **marked.options)
    try:
        text = render()
    except UsageError:
        _check_by_turn(tokenizer, marked)  # which names the cause, if that is more than a spelling
        raise
    takes_parts = list in content_forms(tokenizer, marked.options.get("chat_template"))
    if not takes_parts and any(is_parts(message.get("content")) for message in marked.messages):
        raise UsageError("a message's `content` is a list of parts, and the chat template takes only text. Join them.")
    return marked.require_in(text, up_to)


class _Marked:
    """A chat and its options with a mark on each piece. `pieces` says by its mark what each is."""

    def __init__(self, messages: Messages, options: Mapping[str, Any]) -> None:
        self.pieces: dict[str, _Piece] = {}
        self.messages = [self._message(turn, dict(message)) for turn, message in enumerate(messages)]
        self.options = dict(options)
        if tools := options.get("tools"):
            self.options["tools"] = [self._function(tool, _Piece(None, "`tools`")) for tool in tools]

    def require_in(self, text: str, up_to: Callable[[int], str]) -> list[str]:
        """Raise for a piece that is not in `text`, nor in the chat `up_to` its own turn. Returns those found there."""
        pruned: list[str] = []
        # What the assistant would learn comes first, as it does the most harm.
        for mark, (turn, what) in sorted(self.pieces.items(), key=lambda pair: pair[1].turn is None):
            if mark in text or what in pruned:
                continue
            if turn is not None and self.messages[turn]["role"] == "assistant" and mark in up_to(turn):
                pruned.append(what)
                continue
            where = f"its {what}" if turn is None else f"the {what} of message {turn} ({self.messages[turn]['role']})"
            way_out = next((advice for word, advice in _WAYS_OUT.items() if word in where), _WAY_OUT)
            raise UsageError(f"the chat template leaves out {where}. {way_out}")
        return pruned

    def _mark(self, piece: _Piece) -> str:
        self.pieces[mark := f"Zq{len(self.pieces)}qZ"] = piece
        return mark

    def _message(self, turn: int, message: Row) -> Row:
        piece = _Piece(turn, "text beside the call" if message.get("tool_calls") else "text")
        if message.get("tool_calls"):
            message["tool_calls"] = [self._function(each, _Piece(turn, "tool call")) for each in message["tool_calls"]]
        if fields := [key for key in REASONING_FIELDS if isinstance(message.get(key), str) and message[key].strip()]:
            mark = self._mark(_Piece(turn, "reasoning"))
            message |= {key: message[key] + mark for key in fields}
        if is_parts(content := message.get("content", "")):
            message["content"] = [self._part(part, piece) for part in content]
        elif not isinstance(content, str):
            if message["role"] in ("user", "assistant") and isinstance(content, list) and _has_types(content):
                raise UsageError(f"message {turn} has a part that is no text, reasoning or image: {content!r:.80}.")
            message["content"] = marked_json(content, self._mark(piece))
        elif content:
            reasoning, answer = split_reasoning(content) if message["role"] == "assistant" else ("", content)
            if reasoning:
                content = content.replace(reasoning, self._text(reasoning, _Piece(turn, "reasoning")), 1)
            message["content"] = content.removesuffix(answer) + self._text(answer, piece)
        return message

    def _part(self, part: Row, piece: _Piece) -> Row:
        pieces = {"text": piece, "thinking": piece._replace(what="reasoning")}
        return part | {key: self._text(part[key], own) for key, own in pieces.items() if isinstance(part.get(key), str)}

    def _text(self, text: str, piece: _Piece) -> str:
        return text + self._mark(piece) if text.strip() else text

    def _function(self, given: Any, piece: _Piece) -> Any:
        """A tool or a call, with or without its `function` wrapper."""
        if not isinstance(given, Mapping):
            return given
        if "function" in given:
            return {**given, "function": self._function(given["function"], piece)}
        marked = {**given, "name": f"{given['name']}{self._mark(piece)}"} if "name" in given else dict(given)
        if isinstance(arguments := given.get("arguments"), Mapping) and arguments:
            marked["arguments"] = marked_json(arguments, self._mark(piece))
        elif isinstance(arguments, str) and arguments.strip("{} "):
            marked["arguments"] = json.dumps({"mark": self._mark(piece)})
        return marked


def _says_much(key: str, value: Any) -> bool:
    """Whether an option would be missed. A model that does not reason needs no switch for it."""
    return key not in SWITCHES and value not in ("", [], {})


def _has_types(content: list[Any]) -> bool:
    """Whether these are parts of a kind that is not known here. Some templates take lists of their own design."""
    return any(isinstance(part, Mapping) and part.get("type") == "text" for part in content)


def _argument_types(message: Mapping[str, Any]) -> list[type]:
    calls = (each for each in message.get("tool_calls") or () if isinstance(each, Mapping))
    return [type(call.get("function", call).get("arguments")) for call in calls]
