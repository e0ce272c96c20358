"""Reading the tool calls in a model's reply, with the library's `parse_response`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..compat import parses_tool_calls, trl_response_templates
from ..errors import UsageError
from ..versions import require
from .chat_template import prompt_and_response
from .rows import Row

_CALL: Row = {"name": "look_up", "arguments": {"word": "fern", "limit": 2}}
_ARGUMENTS = {
    "word": {"type": "string", "description": "A word."},
    "limit": {"type": "integer", "description": "Most."},
}
_PARAMETERS = {"type": "object", "properties": _ARGUMENTS, "required": list(_ARGUMENTS)}
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Looks up.", "parameters": _PARAMETERS}}
# How gpt-oss and Llama 3 also write a call, and how their chat templates do, which is all that TRL's parsers read.
_SPELLINGS = {
    r"<\|channel\|>\w+ (to=functions\.[\w.-]+)[^<]*(?:<\|constrain\|>\s*\w+)?<\|message\|>": (
        r" \1<|channel|>commentary json<|message|>"
    ),
    r'\A\s*(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name"': '{"name"',
    r"<\|eom_id\|>": "<|eot_id|>",
}


def find_response_template(tokenizer: Any) -> Row | None:
    """The tokenizer's own, or else the first of TRL's that reads back a call as this chat template writes it.

    TRL goes by a chat template's exact text, which a vendor or a framework has often edited.
    """
    if not parses_tool_calls(tokenizer):
        return None
    if own := getattr(tokenizer, "response_template", None):
        return own
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a1b2c3d4e", "type": "function", "function": _CALL}],
    }
    with suppress(UsageError):
        prompt, reply = prompt_and_response(tokenizer, [{"role": "user", "content": "?"}, call], {"tools": [_TOOL]})
        known = trl_response_templates()
        return next((each for each in known if read_calls(tokenizer, each, prompt, reply, [_TOOL]) == [_CALL]), None)
    return None


def missing_libraries() -> str:
    """What to upgrade for `find_response_template` to find more. Empty if nothing."""
    try:
        require("Reading tool calls")
    except UsageError as error:
        return str(error)
    return ""


def read_calls(tokenizer: Any, response_template: Row, prompt: str, reply: str, tools: Sequence[Row]) -> list[Row]:
    """Each with a `name` and `arguments`. A reply with a malformed call has none."""
    respelt = reply
    for pattern, usual in _SPELLINGS.items():
        respelt = re.sub(pattern, usual, respelt)
    found = (_parsed(tokenizer, response_template, prompt, text, tools) for text in dict.fromkeys([reply, respelt]))
    return next(filter(None, found), [])


def _parsed(tokenizer: Any, response_template: Row, prompt: str, reply: str, tools: Sequence[Row]) -> list[Row]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        message = tokenizer.parse_response(reply, response_template, prefix=prompt, tools=list(tools))
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        return [{"name": each["name"], "arguments": each.get("arguments")} for each in functions]
    return []
