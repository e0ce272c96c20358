"""Checks of any answer's form. They read the answers to other checks' questions, and so cost nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from .check import Answer, Check, Question, Verdict

_LOOP = re.compile(r"(\S.{0,24}?)\1{5}|(\S.{11,199}?)\2{2}", re.DOTALL)  # a short piece six times, a long one three
_PHRASE, _TOO_OFTEN = 6, 3  # words, and times


def stops(questions: Sequence[Question]) -> Check:
    asked = [replace(each, passes=lambda answer: answer.ended, expected="") for each in questions]
    return Check("stops", "ends its turn within the length that the base model needs", asked)


def repeats(questions: Sequence[Question]) -> Check:
    return Check("repeats", "does not loop", [replace(each, passes=_does_not_loop, expected="") for each in questions])


def reasoning(questions: Sequence[Question]) -> Check:
    """With the template's switch on. Where it has none, the prompts are the same and are not answered twice."""
    asked = [replace(q, passes=_reasons, expected="", reasoning=True) for q in questions]
    return Check("reasoning", "opens and closes a block of reasoning that is not empty, and then answers", asked)


def _reasons(answer: Answer) -> bool:
    return bool(answer.reasoning and answer.text)


def _does_not_loop(answer: Answer) -> Verdict:
    if not answer.text:
        return None
    # Rules and tables are drawn with runs of one mark, and a round number has a run of one digit.
    text = " ".join(re.sub(r"[-=_*#|:]{3,}|(?<![\d,])[\d,]{6,16}(?![\d,])", " ", answer.text).split()) + " "
    words = re.findall(r"[^\W\d]+", text.casefold())
    phrases = Counter(zip(*(words[start:] for start in range(_PHRASE)), strict=False))
    return not (_LOOP.search(text) or max(phrases.values(), default=0) >= _TOO_OFTEN)
