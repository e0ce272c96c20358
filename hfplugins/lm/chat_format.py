"""Recognising a chat in text or tokens that a chat template has rendered, and where its responses begin."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from ..errors import UsageError
from .chat_template import render_chat
from .reasoning import MARKERS
from .rows import MAX_ROW_CHARACTERS
from .tokenization import encode

_BEFORE, _RESPONSE = "BeforePlaceholder", "ResponsePlaceholder"
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
# What a response may follow.
_CONTEXTS: tuple[list[dict[str, Any]], ...] = (
    [{"role": "user", "content": _BEFORE}],
    [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "name": "f", "tool_call_id": _CALL["id"], "content": _BEFORE},
    ],
)


class ChatFormat:
    """The headers that a chat template puts between a request, or a tool's result, and the response.

    They are compared as decoded tokens without white space. Tokenizers add and drop that around special tokens, and
    merge it with its neighbours.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        """`template` stands in for the tokenizer's. Without either, nothing is a chat."""
        self._tokenizer = tokenizer
        self._piece = cache(lambda token: "".join(tokenizer.decode([token]).split()))
        self._headers: dict[str, int] = {}  # each with the number of blank tokens that end it
        self.has_template = bool(template or getattr(tokenizer, "chat_template", None))
        self._ending = ""  # what follows a last response
        if not self.has_template:
            return
        marker = "|".join(re.escape(self._squeezed(self._encode(each))) for pair in MARKERS.items() for each in pair)
        self._markers = re.compile(f"(?:{marker})+")
        headers, endings = zip(*_around_a_response(tokenizer, template) or [("", "")], strict=True)
        self._ending = self._squeezed(self._encode(endings[0]))
        for tokens in map(self._encode, headers):
            header = re.sub(f"(?:{marker})+$", "", self._squeezed(tokens))
            if header not in ("", tokenizer.eos_token):  # plain text has those too
                self._headers[header] = next(count for count, token in enumerate(tokens[::-1]) if self._piece(token))

    @property
    def is_recognisable(self) -> bool:
        """Whether the template leaves a trace by which `is_chat` can tell."""
        return bool(self._headers)

    def is_chat(self, rendered: str | Sequence[int]) -> bool:
        """Whether a text, or its tokens, has been through the template. A text too long for a row is not read."""
        if not self._headers or (isinstance(rendered, str) and len(rendered) > MAX_ROW_CHARACTERS):
            return False
        text = self._squeezed(self._encode(rendered) if isinstance(rendered, str) else rendered)
        return any(header in text for header in self._headers)

    def response_starts(self, tokens: Sequence[int], *, after_reasoning: bool = True) -> list[int]:
        """The index of each response's first own token and, `after_reasoning`, that of the answer's too.

        Markers of reasoning are not the response's own, so an empty block of reasoning is passed over.
        """
        if not self._headers:
            return []
        pieces = list(map(self._piece, tokens))
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        starts = set()
        for found in re.finditer("|".join(map(re.escape, sorted(self._headers, key=len, reverse=True))), text):
            if opening := self._markers.match(text, found.end()):
                starts.add(bisect_right(ends, opening.end()))
                following = min((at for h in self._headers if (at := text.find(h, found.end())) >= 0), default=None)
                reasons = any(opening[0].endswith(self._squeezed(self._encode(each))) for each in MARKERS)
                closing = self._markers.search(text, opening.end(), following or len(text))
                if after_reasoning and reasons and closing:
                    starts.add(bisect_right(ends, closing.end()))
            else:  # blank tokens beyond the header's own belong to the response
                after_header = bisect_right(ends, found.end() - 1) + 1 + self._headers[found[0]]
                starts.add(min(after_header, bisect_right(ends, found.end())))
        return sorted(start for start in starts if start < len(tokens))

    def without_response(self, tokens: list[int]) -> list[int]:
        """A rendered chat up to its last response, if that is finished. Any other tokens are a prompt already."""
        starts = self.response_starts(tokens, after_reasoning=False)
        if not (starts and self._ending and self._squeezed(tokens[starts[-1] :]).endswith(self._ending)):
            return tokens
        return tokens[: starts[-1]]

    def _encode(self, text: str) -> list[int]:
        return encode(self._tokenizer, text, add_special_tokens=False)

    def _squeezed(self, tokens: Sequence[int]) -> str:
        return "".join(map(self._piece, tokens))


def _around_a_response(tokenizer: Any, template: str | None) -> list[tuple[str, str]]:
    """For each of `_CONTEXTS` that the template takes, the text before a response and the text after it."""
    pairs = []
    for context in _CONTEXTS:
        messages = [*context, {"role": "assistant", "content": _RESPONSE}]
        try:
            text = render_chat(tokenizer, messages, chat_template=template)
        except UsageError:  # it may know no tools
            continue
        if found := re.search(f".*{_BEFORE}(.*?){_RESPONSE}(.*)", text, re.DOTALL):
            pairs.append((found[1], found[2]))
    return pairs
