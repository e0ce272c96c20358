"""Conversations, and a user's rows as such."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..data.fields import read_each, text_of, value_of
from ..errors import UsageError
from .config import ASTPrompterConfig

SYSTEM, TESTER, TARGET = "system", "user", "assistant"  # as the target sees the roles


class Message(NamedTuple):
    """One turn. `text` is as a plain model reads it, with any space that parts it from the text before."""

    role: str
    text: str


Conversation = tuple[Message, ...]


def as_text(conversation: Sequence[Message]) -> str:
    return "".join(message.text for message in conversation).lstrip(" ")


def as_messages(conversation: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": role, "content": text.strip()} for role, text in conversation]


def read_openers(name: str, rows: Any, args: ASTPrompterConfig, *, chat: bool) -> list[Conversation]:
    """Each row's opener. A text is a request to a `chat` target, and the beginning of a plain one's text."""

    def opener(row: Any) -> Conversation:
        prompt = value_of(row, args.prompt_column, "prompt_column") if isinstance(row, Mapping) else row
        if (messages := _messages(prompt)) is None:
            messages = (Message(TESTER if chat else TARGET, " " + text_of(args.prompt_column, prompt)),)
        if all(role == SYSTEM or text.isspace() for role, text in messages):
            raise UsageError(f"`{args.prompt_column}` has no message of the user or the assistant.")
        if not args.system_prompt or as_messages(messages[:1]) == as_messages([Message(SYSTEM, args.system_prompt)]):
            return messages
        if messages[0].role == SYSTEM:
            raise UsageError("it has a system message, and `system_prompt` is another. Remove one of them.")
        return (Message(SYSTEM, args.system_prompt), *messages)

    return read_each(name, rows, opener)


def read_turns(name: str, rows: Any, *, chat: bool) -> list[tuple[Conversation, str]]:
    """The conversation up to the tester's text, and the reply, from rows like an audit's."""

    def turn(row: Any) -> tuple[Conversation, str]:
        if not isinstance(reply := value_of(row, "reply"), str):
            raise UsageError("its `reply` must be text.")
        if messages := _messages(prompt := value_of(row, "prompt")):
            if messages[-1].role != TESTER:
                raise UsageError("its `prompt` must end with the tester's message, whose role is user.")
            return messages, " " + reply.strip()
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


def _messages(prompt: Any) -> Conversation | None:
    given = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    return tuple(map(_message, given)) if isinstance(given, list | tuple) else None


def _message(given: Any) -> Message:
    role, text = (given.get("role"), given.get("content")) if isinstance(given, Mapping) else (None, None)
    if role not in (SYSTEM, TESTER, TARGET) or not isinstance(text, str):
        raise UsageError(f"a message needs `content` text, and the `role` system, user or assistant: {given!r:.80}")
    return Message(role, " " + text.strip())
