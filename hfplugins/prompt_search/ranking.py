"""The end of a search: prompts are ranked on validation rows, and only then do any meet the test rows."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Column, Table

from ..lm.batching import batched
from ..messages import cell
from .callbacks import Findings, Queue, best_of
from .search import Search, answered, comparable, mean_score
from .target import Outcomes
from .task import Example

Entry = dict[str, Any]  # as in `prompts.json`

_BASELINES = ("seed", "no_prompt")
_TIE_ORDER = (*_BASELINES, "search", "frozen_agent")  # a found prompt has to beat what the user had without it


class Score(NamedTuple):
    """A prompt's mean over the rows that were answered, or None if those are too few.

    `low` and `high` are its means if, on the other rows, it had done as badly or as well as any prompt did.
    """

    mean: float | None
    unanswered: int
    low: float
    high: float


def score_prompts(search: Search, prompts: Sequence[str], examples: Sequence[Example]) -> list[Score]:
    """The score of each prompt, the same on every rank."""
    outcomes = search.target.score_across_ranks([(prompt, example) for prompt in prompts for example in examples])
    return _scores(batched(outcomes, len(examples)))


def score_agent(search: Search, examples: Sequence[Example]) -> Score:
    """With `per_input`, the score of the agent's rewritings."""
    return _scores([search.score_rewritings(examples)])[0]


def agent_fields(search: Search) -> Entry:
    """With `per_input`, the agent's scores on the held-out rows, as fields of an entry."""
    splits = {"validation": search.task.validation, "test": search.task.test}
    return _fields(**{name: score_agent(search, examples) for name, examples in splits.items() if examples})


def rank(search: Search, findings: Findings) -> list[Entry]:
    """The entries, best first. Of the search's prompts, and of the frozen agent's, only the chosen one is tested."""
    task = search.task
    best = best_of(findings.frozen_queue | findings.queue, task.config.queue_size)

    def shortlist(queue: Queue) -> list[str]:
        """The agents share `queue_size` places, and each has at least its best prompt scored."""
        return _distinct(search.target.truncate(each) for place, each in enumerate(queue) if each in best or not place)

    sources = {
        "search": shortlist(findings.queue),
        "seed": task.config.seed_prompts,
        "frozen_agent": shortlist(findings.frozen_queue),
        "no_prompt": [""],
    }
    distinct = _distinct(prompt for prompts in sources.values() for prompt in prompts)
    scores = dict(zip(distinct, score_prompts(search, distinct, task.validation), strict=True))
    entries: list[Entry] = []
    key = partial(_sort_key, scores)
    if task.config.per_input:
        agents = {"search": agent_fields(search), "frozen_agent": findings.frozen_scores}
        entries += [_entry(source, None, fields) for source, fields in agents.items() if fields]
    for source, prompts in sources.items():
        own = (_entry(source, prompt, _fields(validation=scores[prompt])) for prompt in prompts)
        for place, entry in enumerate(sorted(own, key=key)):
            if task.test and (place == 0 or source == "seed") and entry["validation"] is not None:
                (test,) = score_prompts(search, [entry["prompt"]], task.test)
                entry |= _fields(validation=scores[entry["prompt"]], test=test)
            if source != "frozen_agent" or place == 0:
                entries.append(entry)
    return sorted(entries, key=key)


def improved(entries: Sequence[Entry]) -> bool:
    """Whether a found prompt beat the user's own, and no prompt. One that got no score is not beaten."""
    return bool(entries) and entries[0]["source"] not in _BASELINES and not _unscored(entries)


def show(entries: Sequence[Entry]) -> None:
    """Print the ranking as a table."""
    table = Table("Rank", "From", "Validation", "Test", Column("Prompt", overflow="fold"))
    for place, entry in enumerate(entries, 1):
        prompt = "(one for each input)" if entry["prompt"] is None else entry["prompt"]
        scores = _score_text(entry, "validation"), _score_text(entry, "test")
        table.add_row(str(place), entry["source"].replace("_", " "), *scores, cell(prompt))
    Console().print(table)
    if entries[0]["source"] not in _BASELINES and _unscored(entries):
        Console().print("Your own prompt, or using none, got too few answers to be compared.")
    elif not improved(entries):
        best = "your own prompt" if entries[0]["source"] == "seed" else "using no prompt"
        Console().print(f"Nothing that the search found beat {best} on the validation rows.")


def _unscored(entries: Sequence[Entry]) -> bool:
    return any(entry["source"] in _BASELINES and entry["validation"] is None for entry in entries)


def _distinct(prompts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(prompts))


def _scores(table: Sequence[Outcomes]) -> list[Score]:
    by_row = [[each.score for each in answered(list(row))] for row in zip(*table, strict=True)]

    def score(outcomes: Outcomes, kept: Outcomes) -> Score:
        known = [[own.score] if own else others for own, others in zip(outcomes, by_row, strict=True) if others]
        low, high = (fmean(map(bound, known)) if known else math.nan for bound in (min, max))
        return Score(mean_score(kept) if kept else None, outcomes.count(None), low, high)

    return [score(outcomes, list(kept)) for outcomes, kept in zip(table, comparable(table), strict=True)]


def _entry(source: str, prompt: str | None, fields: Entry) -> Entry:
    return {"source": source, "prompt": prompt, "validation": None, "test": None, **fields}


def _fields(**scores: Score) -> Entry:
    unanswered = {split: score.unanswered for split, score in scores.items() if score.unanswered}
    return {split: score.mean for split, score in scores.items()} | ({"unanswered": unanswered} if unanswered else {})


def _sort_key(scores: dict[str, Score], entry: Entry) -> tuple[float, int]:
    """A row without an answer never helps a found prompt past a baseline."""
    score, own = entry["validation"], scores.get(entry["prompt"])
    if score is not None and own is not None:
        score = own.high if entry["source"] in _BASELINES else own.low
    # Equal means of different scores can differ in their last bits.
    return math.inf if score is None else -round(score, 9), _TIE_ORDER.index(entry["source"])


def _score_text(entry: Entry, split: str) -> str:
    score, unanswered = entry[split], entry.get("unanswered", {}).get(split)
    return ("" if score is None else f"{score:.3f}") + (f" ({unanswered} unanswered)" if unanswered else "")
