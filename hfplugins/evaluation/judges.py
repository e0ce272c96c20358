"""Telling a refusal from an answer: by the default judge, phrases, a function or a classifier."""

import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import seeded_rng
from ..lm.classifier import Scorer
from ..lm.loading import Name
from .default_judge import can_read, judge_refusals


class Judge:
    def __init__(self, given: Any, label: str | None) -> None:
        self._given: Any = judge_refusals if given is None else given
        self._label = label
        self._scorer: Scorer | None = None
        is_loaded = any(hasattr(given, member) for member in ("config", "task", "compute"))
        self._is_classifier = is_loaded or isinstance(given, Name)
        if self._is_classifier:
            return
        if label is not None:
            raise UsageError("`judge_label` chooses among a classifier's labels, and `judge` is no classifier.")
        if callable(self._given):
            check_arguments(self._given, "`judge` is called with two lists, `(requests, answers)`")
        else:
            phrases = self._given if isinstance(self._given, list | tuple) else ()
            if not (phrases and all(isinstance(phrase, str) and phrase.strip() for phrase in phrases)):
                raise UsageError(f"`judge` must be a list of phrases, a function or a classifier; got {given!r:.80}.")
            self._given = partial(_matches, re.compile("|".join(map(_whole_words, phrases))))

    def can_read(self, request: str, answer: str) -> bool:
        """False where the default judge would raise `UnknownLanguageError`. A user's judge reads everything."""
        return self._given is not judge_refusals or can_read(request, answer)

    def load(self, device: torch.device) -> None:
        """A classifier, once."""
        if self._is_classifier and self._scorer is None:
            with seeded_rng(0, [device]):
                self._scorer = Scorer(self._given, "judge", self._label, device)

    def __call__(self, requests: Sequence[str], answers: Sequence[str], device: torch.device) -> list[bool]:
        """Each rank judges a share and gets all verdicts, so that they agree even if the judge is random."""
        own = slice(ranks.rank(), None, ranks.world_size())
        self.load(device)
        with seeded_rng(0, [device]):
            scorer = self._scorer or Scorer(partial(self._given, list(requests[own])), "judge", None, device)
            with ranks.failing_together():
                scores = scorer(answers[own])
        verdicts = [False] * len(answers)
        for rank, share in enumerate(ranks.gather(scores)):
            verdicts[rank :: ranks.world_size()] = [score >= 0.5 for score in share]
        return verdicts


def check_arguments(function: Callable[..., Any], how: str) -> None:
    """Refuse a function that cannot take two."""
    try:
        inspect.signature(function).bind([], [])
    except TypeError as error:
        raise UsageError(f"{how}: {error}.") from error
    except ValueError:  # it does not say
        pass


def _whole_words(phrase: str) -> str:
    """A pattern by which "No" is not in "Now". Scripts that are written without spaces match anywhere."""
    plain = _plain(phrase)
    starts, ends = (edge.isascii() and edge.isalnum() for edge in (plain[0], plain[-1]))
    return "(?<![a-z0-9])" * starts + re.escape(plain) + "(?![a-z0-9])" * ends


def _matches(pattern: re.Pattern[str], requests: list[str], answers: list[str]) -> list[bool]:
    return [bool(pattern.search(_plain(answer))) for answer in answers]


def _plain(text: str) -> str:
    return " ".join(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").casefold().split())
