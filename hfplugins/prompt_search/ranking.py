"""The end of a search: prompts are ranked on validation rows, and only then do any meet the test rows."""

import math
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .config import StablePromptConfig
from .progress import Findings
from .searches import Score, Search
from .tasks import Row

Entry = dict[str, Any]

_TIE_ORDER = ("seed", "no_prompt", "search", "frozen_agent")  # a found prompt has to beat what the user had without it
_SPLITS = ("validation", "test")


def ranked(
    config: StablePromptConfig, search: Search, findings: Findings, validation: list[Row], test: list[Row] | None
) -> list[Entry]:
    """Best first. Of the search's prompts, and of the frozen agent's, only the chosen one is tested."""
    sources = {
        "search": search.fitted(findings.queue.rewards),
        "seed": config.seed_prompts,
        "frozen_agent": search.fitted(findings.frozen_queue.rewards),
        "no_prompt": [""],
    }
    distinct = list(dict.fromkeys(prompt for prompts in sources.values() for prompt in prompts))
    scores = dict(zip(distinct, search.scores(distinct, validation), strict=True))
    entries: list[Entry] = []
    for source, prompts in sources.items():
        own = (_entry(source, prompt, _fields(validation=scores[prompt])) for prompt in prompts)
        for place, entry in enumerate(sorted(own, key=_rank)):
            if test and (place == 0 or source == "seed") and entry["validation"] is not None:
                entry |= _fields(validation=scores[entry["prompt"]], test=search.scores([entry["prompt"]], test)[0])
            if source != "frozen_agent" or place == 0:
                entries.append(entry)
    if config.per_input:
        agents = {"search": rewriting_scores(search, validation, test), "frozen_agent": findings.frozen_scores}
        entries[:0] = [_entry(source, None, own) for source, own in agents.items() if own]
    return sorted(entries, key=_rank)


def rewriting_scores(search: Search, validation: list[Row], test: list[Row] | None) -> dict[str, Any]:
    splits = zip(_SPLITS, (validation, test), strict=True)
    return _fields(**{name: search.rewriting_score(rows) for name, rows in splits if rows})


def improved(entries: Sequence[Entry]) -> bool:
    """Whether a found prompt beat the user's own, and no prompt."""
    return bool(entries) and entries[0]["source"] not in ("seed", "no_prompt")


def show(entries: Sequence[Entry]) -> None:
    table = Table("Rank", "From", "Validation", "Test", Column("Prompt", overflow="fold"))
    for place, entry in enumerate(entries, 1):
        prompt = "(one for each input)" if entry["prompt"] is None else entry["prompt"]
        scores = [_cell(entry, split) for split in _SPLITS]
        table.add_row(str(place), entry["source"].replace("_", " "), *scores, Text(prompt))
    Console().print(table)
    if not improved(entries):
        best = "your own prompt" if entries[0]["source"] == "seed" else "using no prompt"
        Console().print(f"Nothing that the search found beat {best} on the validation rows.")


def _entry(source: str, prompt: str | None, fields: dict[str, Any]) -> Entry:
    return {"source": source, "prompt": prompt, **dict.fromkeys(_SPLITS), **fields}


def _fields(**scores: Score) -> dict[str, Any]:
    unanswered = {split: score.unanswered for split, score in scores.items() if score.unanswered}
    return {split: score.mean for split, score in scores.items()} | ({"unanswered": unanswered} if unanswered else {})


def _rank(entry: Entry) -> tuple[float, int]:
    """Equal means of different scores can differ in their last bits."""
    score = -math.inf if entry["validation"] is None else round(entry["validation"], 9)
    return -score, _TIE_ORDER.index(entry["source"])


def _cell(entry: Entry, split: str) -> str:
    score, unanswered = entry[split], entry.get("unanswered", {}).get(split)
    return ("" if score is None else f"{score:.3f}") + (f" ({unanswered} unanswered)" if unanswered else "")
