"""From a question to a model's tokens, and from its reply to an answer."""

import re
from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from ...errors import UsageError
from ...lm.batching import position_limit
from ...lm.reasoning import Reply, open_reasoning, reasoning_off, reasoning_on, thought_in
from ...lm.rows import Row, content_text
from ...lm.tokenization import Tokens, prompt_tokens
from ...lm.tool_calls import find_response_template, read_calls
from .check import Answer, Question

_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_DATE = datetime(2026, 1, 15, 12)
_SPEAKERS = {"user": "Question: ", "assistant": "Answer: "}  # for a model without a chat template

LIMITS = (64, 128, 256, 512)  # tokens of an answer


def needed_length(answers: Callable[[int], Sequence[Answer]], questions: int) -> int:
    """The first limit within which a model ends half of its `answers`, to those of some `questions` that fit."""
    for limit in LIMITS:
        if 2 * len(found := answers(limit)) > questions and 2 * sum(each.ended for each in found) >= len(found):
            return limit
    return LIMITS[0]  # it hardly ever ends, and more tokens would only cost time


class Asker:
    """Reasoning is off where a question does not ask for it. With `as_served` the template's default holds."""

    def __init__(self, tokenizer: Any, config: Any, stops: Collection[int], *, as_served: bool = False) -> None:
        self._tokenizer, self._positions, self._as_served = tokenizer, position_limit(config), as_served
        self.stops = stops
        self.has_template = bool(tokenizer.chat_template) and not config.is_encoder_decoder

    @cached_property
    def response_template(self) -> Row | None:
        """None if the model's tool calls cannot be read."""
        return find_response_template(self._tokenizer)

    def tokens(self, question: Question, max_new_tokens: int) -> Tokens:
        """Raises `UsageError`, with a clause, if the model cannot be asked this."""
        if self.has_template:
            options = question.options if self._as_served else self._options(question)
            tokens = prompt_tokens(self._tokenizer, list(question.messages), options, reasoning=self._as_served)
        elif "tools" in question.options:
            raise UsageError("the model has no chat template to offer `tools` in.")
        else:
            turns = [_SPEAKERS.get(each["role"], "") + content_text(each) for each in question.messages]
            tokens = prompt_tokens(self._tokenizer, "\n".join([*turns, _SPEAKERS["assistant"].strip()]))
        if self._positions and len(tokens) + max_new_tokens > self._positions:
            raise UsageError(
                f"a prompt of {len(tokens)} tokens and an answer of {max_new_tokens} exceed the model's "
                f"{self._positions} positions."
            )
        return tokens

    def _options(self, question: Question) -> Row:
        """A template that prints today's date would ask other prompts tomorrow."""
        options, template = dict(question.options), self._tokenizer.chat_template
        if isinstance(template, str) and _TODAY.search(template):
            options.setdefault("chat_template", _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template))
        if not question.reasoning:
            return options
        if "reasoning_effort" in reasoning_off(self._tokenizer, options):
            return {"reasoning_effort": "high", **options}
        return dict(reasoning_on(self._tokenizer, options))

    def answer(self, question: Question, prompt: Tokens, reply: Reply) -> Answer:
        written, tools = reply.reasoning + reply.tokens, question.options.get("tools")
        before, text = map(self._tokenizer.decode, (prompt, written))
        template = self.response_template if tools else None
        return Answer(
            reply.answer and reply.answer.strip(),
            ended=bool(written) and written[-1] in self.stops,
            reasoning=thought_in(open_reasoning(before) + text) if reply.reasoning else "",
            calls=read_calls(self._tokenizer, template, before, text, tools or ()) if template else [],
        )
