"""How well a written answer matches an accepted one."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from ..core.errors import UsageError

Metric = Callable[[str, str], float]

_JOINING = re.compile(r"['\u2019]|(?<=\d),(?=\d{3}\b)")  # don't, 1,000
_TOKEN = re.compile(r"(?:(?<![^\W_])-)?(?:\d+(?:\.\d+)+|(?<![^\W_])\.\d+|\d+)(?![^\W_])|[^\W_]+")


def normalise(text: str) -> str:
    """The first line's words and numbers in lower case. An answer of nothing but symbols keeps them."""
    line = text.strip().partition("\n")[0].lower()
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


_BUILT_IN = {metric.__name__: metric for metric in (exact_match, f1, token_set, contains)}


def matching(answer: str, options: Sequence[str]) -> int | None:
    """The option that the answer names first, as whole words. Of "good" and "good enough", the longer one."""
    text = f" {normalise(answer)} "
    found = [(text.find(f" {normalise(option)} "), -len(option), index) for index, option in enumerate(options)]
    return min((each for each in found if each[0] >= 0), default=(0, 0, None))[2]


def find_metric(given: Any) -> Metric:
    """A built-in's name, a function of an answer and an accepted one, or an `evaluate` metric or its name or path."""
    if isinstance(given, str) and given in _BUILT_IN:
        return _BUILT_IN[given]
    if isinstance(given, str):
        source, _, key = given.partition("#")
        function = _computing(_load(source), key)
    elif hasattr(given, "compute"):
        function = _computing(given, "")
    elif callable(given):
        function = given
    else:
        raise UsageError(f"`metric` must be a name, a function or a metric of `evaluate`; got {given!r}.")

    def checked(answer: str, accepted: str) -> float:
        if not (isinstance(value := function(answer, accepted), Real) and math.isfinite(value)):
            raise UsageError(f"`metric` must give a finite number. For {answer!r} and {accepted!r} it gave {value!r}.")
        return float(value)

    return checked


def _load(source: str) -> Any:
    known = f"`metric` is {source!r}, which is none of {', '.join(_BUILT_IN)}"
    try:
        import evaluate
    except ImportError:
        raise UsageError(f"{known}. For a metric of `evaluate`, install `hfplugins[metrics]`.") from None
    try:
        return evaluate.load(source, keep_in_memory=True)
    except (OSError, ImportError) as error:
        raise UsageError(f"{known}, and `evaluate` cannot load it: {error}") from error


def _computing(module: Any, key: str) -> Metric:
    def compute(answer: str, accepted: str) -> float:
        results = module.compute(predictions=[answer], references=[accepted])
        numbers = [name for name, value in results.items() if isinstance(value, Real)]
        chosen = key or next((name for name in (module.name, "score") if name in numbers), None)
        if chosen not in numbers and (key or len(numbers) != 1):
            raise UsageError(f"The metric gives {', '.join(results)}. Choose a number among them: 'NAME#KEY'.")
        return results[chosen or numbers[0]]

    return compute
