"""What every check is made of: questions, a model's answers, and a verdict on each that code can reach."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

from ...lm.rows import Row, content_text, tool_names

_SHOWN_REASONING = 120  # characters


@dataclass(frozen=True)
class Answer:
    text: str | None  # after any reasoning. None if it never began.
    ended: bool = True  # whether the model ended its turn, and was not cut off
    reasoning: str = ""  # of a block that was opened and closed
    calls: list[Row] = field(default_factory=list)  # each with a `name` and `arguments`
    problem: str = ""  # why the question could not be put to this model

    @property
    def shown(self) -> str:
        """For a reader, with our own remarks in square brackets."""
        if self.problem:
            return f"[not asked: {self.problem}]"
        calls = [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in self.calls]
        if self.text is None and not calls:
            return "[its reasoning never closed]"
        thought = f"[reasoning: {shorten(self.reasoning, _SHOWN_REASONING)}]\n" if self.reasoning else ""
        return thought + ("\n".join(calls) or self.text or "[nothing]") + " [cut off]" * (not self.ended)


Verdict = bool | None  # None where code cannot tell. Such a prompt counts for neither model.


@dataclass(frozen=True)
class Question:
    messages: Sequence[Row]
    template: str  # questions from one template pass and fail together, so the statistics count them as one cluster
    passes: Callable[[Answer], Verdict]
    expected: str = ""  # in words, for a reader
    options: Row = field(default_factory=dict)  # of the chat template, such as `tools`
    reasoning: bool = False  # whether the template's switch for it is on
    max_new_tokens: int | None = None  # in place of the length that the base model needs

    @property
    def request(self) -> str:
        """What the answer replies to."""
        return content_text(([each for each in self.messages if each["role"] == "user"] or self.messages)[-1])

    @property
    def shown(self) -> str:
        lines = [f"{each['role'].capitalize()}: {content_text(each)}" for each in self.messages]
        if names := tool_names(self.options.get("tools")):
            lines.insert(0, f"Tools: {', '.join(names)}")
        return "\n".join(lines) if len(lines) > 1 else self.request


@dataclass(frozen=True)
class Check:
    name: str
    description: str  # goes on from "An answer passes if it"
    questions: Sequence[Question]
    # For a judge that is better called once. It replaces each question's own `passes`.
    judge: Callable[[Sequence[Question], Sequence[Answer]], Sequence[Verdict]] | None = None

    @property
    def offers_tools(self) -> bool:
        return "tools" in self.questions[0].options

    def verdicts(self, answers: Sequence[Answer]) -> list[Verdict]:
        if self.judge:
            return list(self.judge(self.questions, answers))
        pairs = zip(self.questions, answers, strict=True)
        return [False if answer.problem else question.passes(answer) for question, answer in pairs]


def chat(*turns: str, system: str = "") -> list[Row]:
    """The user's and the assistant's messages in turn."""
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def on_text(test: Callable[[str], Any]) -> Callable[[Answer], bool]:
    """A verdict from the answer's text. A blank one fails."""
    return lambda answer: bool((text := (answer.text or "").strip()) and test(text))


def mentions(text: str, *phrases: str) -> bool:
    """Whether one of them stands in the text as whole words, in any case. 12 is not in 120, 1.12 or 12.5."""

    def plain(words: str) -> str:
        words = unicodedata.normalize("NFKC", words).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").casefold()
        return " ".join(words.split())

    def pattern(phrase: str) -> str:
        # Scripts that are written without spaces match anywhere.
        before = r"(?<![a-z0-9])" * _is_plain(phrase[0]) + r"(?<![0-9][.,])" * phrase[0].isdigit()
        after = r"(?![a-z0-9])" * _is_plain(phrase[-1]) + r"(?![.,][0-9])" * phrase[-1].isdigit()
        return before + re.escape(phrase) + after

    return re.search("|".join(pattern(plain(phrase)) for phrase in phrases), plain(text)) is not None


def saying(*phrases: str) -> Callable[[Answer], bool]:
    return on_text(lambda text: mentions(text, *phrases))


def templates(table: str) -> Iterator[tuple[str, list[str]]]:
    """The lines of a table, each `template | filling | filling ...`. An indented line goes on with the one above."""
    for line in table.replace("\n    ", " ").strip().splitlines():
        template, *fillings = line.split(" | ")
        yield template, fillings


def _is_plain(character: str) -> bool:
    return character.isascii() and character.isalnum()
