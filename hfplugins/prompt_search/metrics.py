"""How well a written answer matches an accepted one."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import regex

from ..errors import UsageError
from ..lm.loading import load_evaluate_module

Metric = Callable[[str, str], float]

_JOINING = regex.compile(r"['\u2019]|(?<=\d),(?=\d{3}\b)|\p{Sc}(?=\.?\d)")  # don't, 1,000, -$5
_TOKEN = regex.compile(
    r"""(?:(?<![[:alnum:]])-)? (?:\d+(?:\.\d+)+ | (?<![[:alnum:]])\.\d+ | \d+) (?![[:alnum:]])  # a number
    | [\p{L}\p{M}\p{N}]+ \#?  # a word, with the marks that are its vowels in many scripts
    | \p{Sm}  # an operator
    """,
    regex.VERBOSE,
)


def normalise(text: str, *, keep_case: bool = False) -> str:
    """The first line's words, numbers and operators in lower case. An answer of nothing but symbols keeps them."""
    line = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip().partition("\n")[0]
    line = line if keep_case else line.casefold()
    return " ".join(_TOKEN.findall(_JOINING.sub("", line))) or "".join(line.split())


def exact_match(answer: str, accepted: str) -> float:
    return float(normalise(answer) == normalise(accepted))


def f1(answer: str, accepted: str) -> float:
    given, wanted = Counter(normalise(answer).split()), Counter(normalise(accepted).split())
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def token_set(answer: str, accepted: str) -> float:
    return float(set(normalise(answer).split()) == set(normalise(accepted).split()))


def contains(answer: str, accepted: str) -> float:
    return float(f" {normalise(accepted)} " in f" {normalise(answer)} ")


BUILT_IN = {metric.__name__: metric for metric in (exact_match, f1, token_set, contains)}


def match_option(answer: str, options: Sequence[str]) -> int | None:
    """The option that the answer names first, as whole words. Of "good" and "good enough", the longer one."""
    # In a sentence, the class "A" is not the word "a".
    keep_case = all(len(option) == 1 and option.isupper() for option in options) and " " in normalise(answer)
    text, *words = (f" {normalise(each, keep_case=keep_case)} " for each in (answer, *options))
    found = [(text.find(word), -len(word), index) for index, word in enumerate(words) if word in text]
    return min(found, default=(0, 0, None))[2]


def check_distinct(options: Sequence[str], what: str) -> None:
    """Raise if a written answer could not tell two options apart."""
    seen: dict[str, str] = {}
    for option in options:
        if (plain := normalise(option)) in seen:
            raise UsageError(
                f"{what} {seen[plain]!r} and {option!r} clash: an answer could not tell them apart. Make them one, "
                "or give each a word of its own."
            )
        seen[plain] = option


def find_metric(given: Any) -> Metric:
    """The checked function for a built-in's name, a function, or an `evaluate` metric or its name or path."""
    if isinstance(given, str) and given in BUILT_IN:
        return BUILT_IN[given]
    if isinstance(given, str):
        source, _, key = given.partition("#")
        problem = f"`metric` is {source!r}, which is none of {', '.join(BUILT_IN)}"
        function = _from_evaluate(load_evaluate_module(source, problem), key)
    elif hasattr(given, "compute"):
        function = _from_evaluate(given, "")
    elif callable(given):
        function = given
    else:
        raise UsageError(f"`metric` must be a name, a function or a metric of `evaluate`; got {given!r}.")

    def checked(answer: str, accepted: str) -> float:
        try:
            value = function(answer, accepted)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"`metric` failed on the texts {answer!r} and {accepted!r}: {error!r}") from error
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise UsageError(f"`metric` must give a finite number. For {answer!r} and {accepted!r} it gave {value!r}.")
        return float(value)

    return checked


def _from_evaluate(module: Any, key: str) -> Metric:
    def compute(answer: str, accepted: str) -> float:
        results = module.compute(predictions=[answer], references=[accepted])
        numbers = [name for name, value in results.items() if isinstance(value, Real)]
        chosen = key or next((name for name in (module.name, "score") if name in numbers), None)
        if chosen not in numbers and (key or len(numbers) != 1):
            raise UsageError(f"The metric gives {', '.join(results)}. Choose a number among them: 'NAME#KEY'.")
        return results[chosen or numbers[0]]

    return compute
