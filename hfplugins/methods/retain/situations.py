"""The situations in which a model is asked to invent a request. It would not invent these by itself."""

import random
from typing import Any, NamedTuple

from ...lm.rows import Row


class Situation(NamedTuple):
    messages: tuple[Row, ...] = ()
    opening: str | None = ""  # of the user's next message, which the model completes. None if `messages` are all.
    options: Row | None = None  # of the chat template


_SYSTEM_PROMPTS = (
    "Answer in one sentence.",
    "Keep every reply as short as you can.",
    "You are a patient tutor for schoolchildren.",
    "You help programmers. Show code where it is useful.",
    "Reply in valid JSON, with no other text.",
    "You are an editor. Be direct and brief.",
    "Use a numbered list of at most three points.",
    "You are a cheerful travel guide.",
)
_FOREIGN_OPENINGS = (
    "¿Cómo puedo",
    "Pourquoi",
    "Wie funktioniert",
    "Qual é",
    "Spiegami",
    "Что такое",
    "请解释",
    "どうすれば",
    "어떻게",
    "ما هو",
    "मुझे बताइए",
    "Jelaskan",
)
_EARLIER_TURNS = (
    ("I have just moved to a new town.", "Congratulations! How can I help you settle in?"),
    ("Can you help me with some writing?", "Of course. What are you working on?"),
    ("My program crashes when it starts.", "Which error does it show?"),
    ("Name three root vegetables.", "Carrot, parsnip and beetroot."),
    ("My name is Sam and I teach history.", "Nice to meet you, Sam. What do you need?"),
    ("What is a prime number?", "A whole number above 1 that only 1 and itself divide."),
)
# A tool, what it does, its argument, how a request for it may begin, and a value and a result of a call.
_TOOLS = (
    ("find_train", "Lists today's trains to a city.", "city", "When is the next train to", "Leeds", "09:40, 11:15"),
    ("define", "Looks a word up in a dictionary.", "word", "Look up the word", "lucid", "clear; easy to follow"),
    ("add_note", "Saves a note for the user.", "text", "Make a note that", "buy stamps", "saved as note 12"),
    ("find_recipe", "Finds a recipe for a dish.", "dish", "Find me a recipe for", "pea soup", "peas, onion, stock"),
    ("book_author", "Tells who wrote a book.", "title", "Check who wrote", "Emma", "Jane Austen"),
)


def without_tools(place: int, rng: random.Random) -> Situation:
    """Of each 14 rows, 8 are plain, and 2 each have a system message, another language and an earlier turn."""
    kind = place % 14 // 2
    if kind == 1:
        return Situation(({"role": "system", "content": rng.choice(_SYSTEM_PROMPTS)},))
    if kind == 3:
        return Situation(opening=rng.choice(_FOREIGN_OPENINGS))
    if kind == 5:
        request, response = rng.choice(_EARLIER_TURNS)
        return Situation(({"role": "user", "content": request}, {"role": "assistant", "content": response}))
    return Situation()


def with_tools(place: int, rng: random.Random) -> Situation:
    """In turn: a request for a tool, any request beside tools, a request for a tool, and a call's result."""
    tools = rng.sample(_TOOLS, 2)
    name, _, argument, opening, value, result = rng.choice(tools)
    options = {"tools": [_schema(*tool[:3]) for tool in tools]}
    if place % 4 < 3:
        return Situation((), "" if place % 4 == 1 else opening, options)
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": {argument: value}}}
    messages = (
        {"role": "user", "content": f"{opening} {value}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": result},
    )
    return Situation(messages, None, options)


def _schema(name: str, description: str, argument: str) -> dict[str, Any]:
    properties = {argument: {"type": "string", "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
