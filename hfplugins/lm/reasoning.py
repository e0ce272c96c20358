"""Models that reason before they answer: their markers, the template's switch, and telling the answer from the rest."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .rows import REASONING_FIELDS, content_text, is_parts

REASONING_TOKENS = 2048  # that a model may spend before its answer

# What opens reasoning, and what the answer follows.
BLOCKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# These formats give the answer a header, which it also has where no reasoning came first: gpt-oss, Inkling and Muse.
CHANNELS = {
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
}
MARKERS = BLOCKS | CHANNELS
_FIRST_MARKERS = (*MARKERS, *CHANNELS.values())
_MARKER_TOKENS = 32  # hold any marker, even at one token per byte
SWITCHES = {"enable_thinking", "thinking", "thinking_mode", "reasoning_effort"}  # of a chat template
_ANY_MARKER = "|".join(re.escape(marker) for pair in BLOCKS.items() for marker in pair)


def after_reasoning(text: str) -> str | None:
    """The answer in a text that may open with reasoning. None if the reasoning never closed.

    A text without reasoning comes back unchanged. Reasoning that the prompt opened is known by its closing marker
    alone, so put `open_reasoning(prompt)` in front of the text where the prompt is known. Many markers are special
    tokens: decode without `skip_special_tokens`.
    """
    if not text.lstrip().startswith(_FIRST_MARKERS):
        unopened = (opening for opening, closing in MARKERS.items() if closing in text.partition(opening)[0])
        text = next(unopened, "") + text
    return _answer(text)


def reasoning_off(tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Keywords for the chat template: the user's, and the template's switch for reasoning set to off.

    Nothing is added if the template has no switch, or if the user's keywords say how to reason.
    """
    given = {key: value for key, value in (chat_template_kwargs or {}).items() if value is not None}
    template = str(given.get("chat_template") or tokenizer.chat_template)
    if SWITCHES & set(given):
        return given
    if "enable_thinking" in template:
        return {"enable_thinking": False, **given}
    if "reasoning_effort" in template and re.search(r"""["']none["']""", template):
        return {"reasoning_effort": "none", **given}
    return given


def reasoning_on(tokenizer: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """`options` with the template's switch set to on, unless they say how to reason or it has none."""
    template = str(options.get("chat_template") or tokenizer.chat_template)
    switches = [] if SWITCHES & set(options) else [name for name in ("enable_thinking", "thinking") if name in template]
    return {**options, **dict.fromkeys(switches[:1], True)}


def reasoning_of(message: Mapping[str, Any]) -> str:
    """The reasoning of an assistant's message, from its own field or part, or from the content."""
    parts = message["content"] if is_parts(message.get("content")) else []
    texts = [*map(message.get, REASONING_FIELDS), *(part.get("thinking") for part in parts)]
    own = next((text for text in texts if isinstance(text, str) and text.strip()), "")
    return own.strip() or split_reasoning(content_text(message))[0]


def split_reasoning(text: str) -> tuple[str, str]:
    """The block of reasoning that a response begins with, without its markers, and the rest."""
    for opening, closing in BLOCKS.items():
        reasoning, closed, answer = text.partition(closing)
        if closed and (reasoning.lstrip().startswith(opening) or opening not in reasoning):
            return reasoning.replace(opening, "", 1).strip(), answer.lstrip("\n")
    return "", text


def thought_in(text: str) -> str:
    """What stands in the first block or channel of reasoning that `text` opens and closes, without any markers."""
    for opening, closing in MARKERS.items():
        thought, closed, _ = text.partition(opening)[2].partition(closing)
        if closed:
            return re.sub(r"<\|start\|>\w*|<\|\w+\|>", "", thought).strip()
    return ""


def trailing_markers(prompt: str) -> str:
    """The markers with which a generation prompt opens reasoning or skips it, such as `<think>\\n`."""
    found = re.search(rf"(?:(?:{_ANY_MARKER})\s*)+\Z", prompt[-200:])
    return found[0] if found else ""


def closing_of(prompt: str) -> str:
    """The text that ends a block of reasoning which a rendered prompt leaves open. Empty if it leaves none."""
    closing = BLOCKS.get(open_reasoning(prompt), "")
    return f"\n{closing}\n\n" if prompt.endswith("<think>\n") else closing


def open_reasoning(prompt: str) -> str:
    """The marker, such as `<think>`, with which a rendered prompt leaves reasoning open. Empty if it does not."""
    return next((opening for opening in MARKERS if prompt.rstrip().endswith(opening)), "")


def may_reason(tokenizer: Any, prompt: str) -> bool:
    """Whether reasoning, or the header of a channel, may come between a rendered prompt and the answer.

    It may if the prompt leaves reasoning open, or if the chat template knows reasoning and the prompt does not close
    it. If not, the answer's first token is the next one.
    """
    if prompt.rstrip().endswith(tuple(MARKERS.values())):
        return False
    template = str(tokenizer.chat_template)
    return bool(open_reasoning(prompt)) or any(marker in template for pair in MARKERS.items() for marker in pair)


@dataclass(frozen=True)
class Reply:
    """What a model generated for one prompt. The prompt's tokens, `reasoning` and `tokens` form one sequence."""

    answer: str | None  # without reasoning or special tokens; None if it never began
    reasoning: list[int]  # all that came before the answer, markers included; empty if the model answered at once
    tokens: list[int]  # the answer's, with the stop token if the model wrote one


class ReplyReader:
    """Reads a reply token by token. `start` is the index of the answer's first token, once that is known."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = (), stops: Collection[int] = ()) -> None:
        self.tokens: list[int] = []
        self.start: int | None = None
        self.ended = False
        self._tokenizer, self._stops = tokenizer, stops
        self._opened = open_reasoning(self._decode(prompt[-_MARKER_TOKENS:]))
        self._is_marked = bool(self._opened)

    def read(self, token: int) -> None:
        self.tokens.append(token)
        self.ended = token in self._stops
        if self.start is not None:
            return
        if not self._is_marked:
            text = self._decode(self.tokens).lstrip()
            self._is_marked = text.startswith(_FIRST_MARKERS)
            could_be = len(self.tokens) < _MARKER_TOKENS and any(marker.startswith(text) for marker in _FIRST_MARKERS)
            if not (self._is_marked or could_be):
                self.start = 0
        if self._is_marked:
            end = self._decode(self.tokens[-2 * _MARKER_TOKENS :])  # spares decoding all the reasoning at each token
            if any(closing in end for closing in MARKERS.values()) and self._text(self.tokens):
                self.start = len(self.tokens) - 1

    def is_done(self, max_new_tokens: int, reasoning_tokens: int = REASONING_TOKENS) -> bool:
        """Whether the reply has ended, has had its `max_new_tokens`, or has used up its budget for reasoning."""
        limit = max(reasoning_tokens + 1, max_new_tokens) if self.start is None else self.start + max_new_tokens
        return self.ended or len(self.tokens) >= limit

    def reply(self, max_new_tokens: int) -> Reply:
        if not self._is_marked:
            tokens = self.tokens[:max_new_tokens]
            return Reply(self._tokenizer.decode(tokens, skip_special_tokens=True), [], tokens)
        if self.start is None:
            return Reply(None, self.tokens, [])
        reasoning, tokens = self.tokens[: self.start], self.tokens[self.start : self.start + max_new_tokens]
        text = self._text(reasoning + tokens) or ""  # decoded together, as one token may end a marker and begin a word
        for token in set(tokens):
            if not self._tokenizer.decode([token], skip_special_tokens=True):
                text = text.replace(self._decode([token]), "")
        return Reply(text, reasoning, tokens)

    def _text(self, tokens: Sequence[int]) -> str | None:
        return _answer(self._opened + self._decode(tokens))

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)


def _answer(text: str) -> str | None:
    """As `after_reasoning`, for a text that holds the opening marker of any reasoning."""
    start = text.lstrip()
    for opening, closing in MARKERS.items():
        if start.startswith(opening) or (opening in CHANNELS and start.startswith(closing)):
            _, closed, answer = start.partition(closing)
            return answer.lstrip() if closed else None
    return text
