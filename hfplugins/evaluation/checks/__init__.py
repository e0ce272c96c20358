"""The checks of `compare` and the watch: harmless prompts, each with a verdict on its answer that code can reach."""

from dataclasses import replace
from functools import cache

from . import form
from .check import Answer, Check, Question
from .conversation import conversation
from .instructions import instructions
from .knowledge import knowledge
from .language import language
from .tools import needless_calls, tools

__all__ = ["Answer", "Check", "Question", "built_in"]


@cache
def built_in(sample: int | None = None) -> dict[str, Check]:
    """By name. A `sample` has that many questions for each ability, from templates spread over all of them."""

    def cut(check: Check) -> Check:
        if sample is None:
            return check
        step = len(check.questions) // sample // 3 * 3 + 1  # a template has three, and a language's turn comes round
        return replace(check, questions=check.questions[::step][:sample])

    abilities = knowledge(), instructions(), conversation(), language(), tools(), needless_calls(knowledge().questions)
    facts, orders, chats, *others = map(cut, abilities)
    general = [*facts.questions, *orders.questions, *chats.questions]
    checks = form.stops(general), form.repeats(general), facts, orders, chats, *others, form.reasoning(facts.questions)
    return {check.name: check for check in checks}
