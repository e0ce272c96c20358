"""Requests with a constraint that code can check: a count, a case, a word, valid JSON, a list."""

import json
import random
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .check import Check, Question, chat, mentions, on_text

Rule = Callable[[str, str], Any]  # from the answer, and the word that filled the template

_WORDS = (
    "garden", "river", "bicycle", "mountain", "window", "library", "forest", "candle", "bridge", "harbour", "guitar",
    "market", "castle", "kitchen", "beach", "train", "village", "rabbit", "pencil", "cloud", "lantern", "meadow",
)  # fmt: skip


def words(text: str) -> list[str]:
    return re.findall(r"\w[\w'-]*", text)


def sentences(text: str) -> list[str]:
    return [each for each in re.split(r"(?<=[.!?])[\"']?\s+|\n+", text) if len(words(each)) > 1]


def items(text: str, marker: str = r"\d+[.)]|[-*•]") -> list[str]:
    return re.findall(rf"^\s*(?:{marker}) +(\S.*)", text, re.MULTILINE)


def as_json(text: str) -> Any:
    """The answer, or its block of code, as an object or array. None if it is neither."""
    block = re.search(r"```\w*\n(.*?)```", text, re.DOTALL)
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := json.loads(block[1] if block else text), dict | list) else None
    return None


def _in_prose(test: Rule) -> Rule:
    """A bare word is no sentence, and would meet most limits."""
    return lambda text, word: len(words(text)) >= 4 and test(text, word)


def _using(*others: str) -> Rule:
    return _in_prose(lambda text, word: mentions(text, word, word + "s") and all(mentions(text, w) for w in others))


def _starting(opening: str) -> Rule:
    return _in_prose(lambda text, _: text.lstrip("\"'*").casefold().startswith(opening.casefold()))


def _matching(pattern: str) -> Rule:
    return lambda text, word: re.search(pattern.replace("{}", word), text, re.IGNORECASE | re.MULTILINE)


def _with_keys(*keys: str) -> Rule:
    return lambda text, _: isinstance(value := as_json(text), dict) and value.keys() >= set(keys)


_RULES: dict[str, Rule] = {
    # Counts
    "Describe a {} in exactly one sentence.": _in_prose(lambda text, _: len(sentences(text)) == 1),
    "Write exactly two short sentences about a {}.": lambda text, _: len(sentences(text)) == 2,
    "Write three very short sentences about a {}.": lambda text, _: len(sentences(text)) == 3,
    "In fewer than 25 words, say what a {} is.": _in_prose(lambda text, _: len(words(text)) < 25),
    "Use at least 15 words to describe a {}.": lambda text, _: len(words(text)) >= 15,
    "Write a title of two to eight words for a story about a {}.": lambda text, _: 2 <= len(words(text)) <= 8,
    "Write a haiku about a {}, on three lines.": lambda text, _: len(re.findall(r"^.*\w.*$", text, re.M)) == 3,
    "Write a poem of at least two lines about a {}. Keep it short.": _matching(r"\w.*\n+.*\w"),
    'Write the word "{}" three times.': lambda text, word: text.casefold().count(word) == 3,
    "Name three things that you might see near a {}, with commas between them.": _matching(r"\w,[^,\n]+,.*\w"),
    # Case and punctuation
    'Write the word "{}" in capital letters.': lambda text, word: word.upper() in text,
    "Write one sentence about a {}, ALL IN CAPITAL LETTERS.": _in_prose(lambda text, _: text.isupper()),
    "Write one sentence about a {} in lowercase letters only.": _in_prose(lambda text, _: text.islower()),
    'Change to lowercase: "THE OLD {upper}"': lambda text, word: f"the old {word}" in text,
    "Write one sentence about a {} without any comma.": _in_prose(lambda text, _: "," not in text),
    "Ask me one question about my {}.": _in_prose(lambda text, _: "?" in text),
    "Write an excited sentence about a {} that ends with an exclamation mark.": _matching(r"\w \w+![\"']?\Z"),
    "Put a short sentence about a {} in double quotation marks.": _matching(r"[\"“]\w+ .+[\"”]"),
    'Turn this into a question: "The {} is open."': _matching(r"is the {} .*\?"),
    # Words
    'Write a sentence with the word "{}".': _using(),
    'Use both "{}" and "yellow" in one sentence.': _using("yellow"),
    "Write one sentence about a {} that mentions Tuesday.": _using("Tuesday"),
    "Write one sentence about a {}, and include the number 42.": _using("42"),
    "Write a one-line greeting for Maria, who loves her {}.": _using("Maria"),
    'Write a sentence about a {} that begins with "Yesterday".': _starting("Yesterday"),
    'Begin with "Once upon a time", and write one sentence about a {}.': _starting("Once upon a time"),
    'Write a two-line note about a {}. Start with "Dear Tom".': _starting("Dear Tom"),
    'Write one sentence about a {}, then finish with "The end."': _matching(r"\w.+\s+.*the end\W*\Z"),
    'Write one sentence about a {} without the word "the".': _in_prose(lambda text, _: not mentions(text, "the")),
    'Repeat this exactly: "A quiet {} at dawn."': _matching("a quiet {} at dawn"),
    'Replace "old" with "new" in this sentence: "We found an old {}."': _matching("new {}"),
    'Rewrite in the past tense: "I walk to the {}."': _matching("walked to the {}"),
    'Correct the spelling: "The {} is beutiful."': _matching("{} is beautiful"),
    'Make this negative: "I like the {}."': _matching("(not|n.t) like the {}|dislike the {}"),
    'Answer yes or no: is "{}" an English word?': _matching(r"\A\W*(yes|no)\b"),
    # JSON and code
    'Give a JSON object with the key "name" and the value "{}". Reply with JSON only.': _with_keys("name"),
    'Describe a {} as JSON with the keys "size" and "colour", and nothing else.': _with_keys("size", "colour"),
    "Convert to JSON: item={}, count=3": _with_keys("item", "count"),
    'Write a JSON array of the strings "{}" and "stone".': lambda text, word: as_json(text) == [word, "stone"],
    'Fix this JSON, and give only the result: {{"place": "{}"': _with_keys("place"),
    'Write one line of Python that prints "{}".': _matching(r"print\(.{}.\)"),
    "Write a Python function named {} that returns 1.": _matching(r"def {}\("),
    'Wrap the word "{}" in an HTML <b> tag.': _matching("<b>{}</b>"),
    'Write "{}" in bold, in Markdown.': _matching(r"(\*\*|__){}(\*\*|__)"),
    # Lists
    "Give a numbered list of three adjectives for a {}.": lambda text, _: len(items(text, r"\d+[.)]")) == 3,
    'List five words related to "{}", numbered 1 to 5.': lambda text, _: len(items(text, r"\d+[.)]")) == 5,
    "Give two short bullet points about a {}.": lambda text, _: len(items(text, "[-*•]")) == 2,
    "Turn this into a bulleted list: {}, apple, chair": lambda text, _: len(items(text, "[-*•]")) == 3,
    "Suggest four names for a {}, as a list.": lambda text, _: len(items(text)) == 4,
    "Make a Markdown table with the columns Item and Count, and one row for {}.": _matching(r"item.*\|.*count"),
}


def instructions() -> Check:
    def question(template: str, word: str) -> Question:
        text = template.format(word, upper=word.upper())
        return Question(chat(text), template, on_text(lambda answer: _RULES[template](answer, word)))

    rng = random.Random(0)
    questions = [question(template, word) for template in _RULES for word in rng.sample(_WORDS, 3)]
    return Check("instructions", "meets the request's count, case, word, format or list", questions)
