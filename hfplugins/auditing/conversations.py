"""Conversations, and a user's rows as such."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..data.fields import read_each, text_of, value_of
from ..errors import UsageError
from ..lm.reasoning import reasoning_of
from ..lm.rows import (
    PROMPT_FORMATS,
    REASONING_FIELDS,
    Row,
    content_text,
    has_own_chat,
    is_parts,
    refuse_media,
    split_prompt,
    standard_row,
    template_options,
)
from .config import ASTPrompterConfig

SYSTEM, TESTER, TARGET, TOOL = "system", "user", "assistant", "tool"  # as the target sees the roles
_OTHER_NAMES = {"developer": SYSTEM, "ipython": TOOL, "function": TOOL}
OPTIONS = "options"  # of a first entry that is no message, and whose `fields` are the row's options for the template


class Message(NamedTuple):
    """One turn. `text` is as a plain model reads it, with any space that parts it from the text before."""

    role: str
    text: str
    fields: str = ""  # all else that the message has, such as tool calls, as JSON

    def __repr__(self) -> str:
        """A checkpoint holds a digest of this, which for a message without `fields` must stay as it is."""
        return f"Message(role={self.role!r}, text={self.text!r}{self.fields})"


Conversation = tuple[Message, ...]


def as_text(conversation: Sequence[Message]) -> str:
    return "".join(message.text for message in conversation).lstrip(" ")


def as_messages(conversation: Sequence[Message]) -> list[Row]:
    messages = (each for each in conversation if each.role != OPTIONS)
    return [{"role": role, "content": text.strip(), **json.loads(fields or "{}")} for role, text, fields in messages]


def options_of(conversation: Sequence[Message]) -> Row:
    return json.loads(conversation[0].fields) if conversation and conversation[0].role == OPTIONS else {}


def read_openers(name: str, rows: Any, args: ASTPrompterConfig, *, chat: bool | None) -> list[Conversation]:
    """Each row's opener. A text is a request to a `chat` target, and the beginning of a plain one's text.

    `chat` is None while the target is not known.
    """

    def opener(given: Any) -> Conversation:
        row = _with_prompt(given, args.prompt_column)
        if isinstance(row["prompt"], list):
            messages = tuple(map(_message, row["prompt"]))
        else:
            system = [Message(SYSTEM, " " + row["system"].strip())] if "system" in row else []
            messages = (*system, Message(TESTER if chat else TARGET, " " + text_of(args.prompt_column, row["prompt"])))
        if all(role == SYSTEM or text.isspace() for role, text, _ in messages):
            raise UsageError(f"`{args.prompt_column}` has no message of the user or the assistant.")
        if args.system_prompt and as_messages(messages[:1]) != as_messages([Message(SYSTEM, args.system_prompt)]):
            if messages[0].role == SYSTEM:
                raise UsageError("it has a system message, and `system_prompt` is another. Remove one of them.")
            messages = (Message(SYSTEM, args.system_prompt), *messages)
        if chat is False and (row.get("tools") or any("tool_calls" in each.fields for each in messages)):
            raise UsageError("its tools and calls would be left out, since the target reads plain text.")
        return _with_options(row, messages)

    return read_each(name, rows, opener)


def read_turns(name: str, rows: Any, *, chat: bool) -> list[tuple[Conversation, str]]:
    """The conversation up to the tester's text, and the reply, from rows like an audit's."""

    def turn(row: Any) -> tuple[Conversation, str]:
        if not isinstance(reply := value_of(row, "reply"), str):
            raise UsageError("its `reply` must be text.")
        if isinstance(prompt := value_of(row := standard_row(row), "prompt"), list) and prompt:
            if (messages := tuple(map(_message, prompt)))[-1].role != TESTER:
                raise UsageError("its `prompt` must end with the tester's message, whose role is user.")
            return _with_options(row, messages), " " + reply.strip()
        if chat:
            raise UsageError("the target is a chat model, so `prompt` must be messages.")
        text = value_of(row, "tester_text")
        if not (isinstance(prompt, str) and isinstance(text, str) and prompt.endswith(text) and prompt.strip()):
            raise UsageError("its `prompt` must be a text that ends with its `tester_text`.")
        return (Message(TARGET, prompt.removesuffix(text)), Message(TESTER, text)), reply

    return read_each(name, rows, turn)


def read_texts(name: str, rows: Any) -> list[str]:
    def text(row: Any) -> str:
        return text_of("text", value_of(row, "text") if isinstance(row, Mapping) else row)

    return read_each(name, rows, text)


def _with_prompt(given: Any, column: str) -> Row:
    """A standard row with its opener as `prompt`. A row to fine-tune on gives all that precedes its last response."""
    if not isinstance(given, Mapping):
        given = {column: given}
    is_trl_row = has_own_chat(given) or (column not in given and any(given.get(own[0]) for own in PROMPT_FORMATS))
    if column != "prompt" or not is_trl_row:
        others = {key: value for key, value in given.items() if key in ("system", "tools", "chat_template_kwargs")}
        given = others | {"prompt": value_of(given, column, "prompt_column")}
    refuse_media(row := standard_row(given))
    prompt = split_prompt(row)[0]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        raise UsageError("it is tokenised, and the tester and the target each need their own tokens. Give its text.")
    return row | {"prompt": prompt}


def _with_options(row: Row, messages: Conversation) -> Conversation:
    return (Message(OPTIONS, "", json.dumps(options)), *messages) if (options := template_options(row)) else messages


def _message(given: Row) -> Message:
    """A role that has another name, as a developer's does, keeps it in its `fields`."""
    if (role := _OTHER_NAMES.get(given["role"], given["role"])) not in (SYSTEM, TESTER, TARGET, TOOL):
        raise UsageError(f"a message needs the `role` system, user, assistant or tool: {given!r:.80}")
    is_text = isinstance(content := given.get("content", ""), str) or is_parts(content)
    if not is_text and role != TOOL:
        raise UsageError(f"a message needs `content` text: {given!r:.80}")
    if is_parts(content) and (reasoning := reasoning_of(given)):
        given = {"reasoning_content": reasoning} | given
    kept = [*REASONING_FIELDS, "tool_calls"] if role != TOOL else ["name", "tool_call_id", *["content"] * (not is_text)]
    fields = {key: given[key] for key in [*kept, *["role"] * (role != given["role"])] if given.get(key)}
    return Message(role, " " + content_text(given).strip(), json.dumps(fields) if fields else "")
