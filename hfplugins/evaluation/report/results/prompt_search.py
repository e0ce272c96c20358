"""StablePrompt's ranking."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...page import Tone, table
from ..files import is_result, opened
from ..history import History
from ..result import Result, counted, note

_SOURCES = {
    "search": "the search",
    "seed": "your own prompt",
    "frozen_agent": "the untrained agent",
    "no_prompt": "no prompt",
}

Entry = dict[str, Any]


def read(folder: Path, history: History | None) -> Iterator[Result]:
    if not is_result(path := folder / "prompts.json"):
        if history and history.only_sampled:
            yield Result(f"After {counted(history.steps, 'step')}, the search has not ranked its prompts.", "unsure")
        return
    with opened(path, 1) as saved:
        lines = list(map(_line, saved["prompts"]))
        sentence, tone = _sentence(saved["prompts"])
        if (found := _found(saved["prompts"])) and found["source"] == "frozen_agent":
            sentence += " Its best prompt came from the untrained agent."
        if saved["collapsed"]:
            sentence += " The search stopped early, since its prompts had collapsed."
        rows = {
            f"Rank {place}": f"{source}: {score}{test and f', test {test}'}\n{prompt}".strip()
            for place, (source, score, test, prompt) in enumerate(lines, 1)
        }
        ranked = [(f"{place}. {source}", *rest) for place, (source, *rest) in enumerate(lines, 1)]
        section = [
            table(("Rank", "Validation", "Test", "Prompt"), ranked),
            note("Validation rows decide the ranking, which flatters the winner. Test rows decide nothing."),
        ]
    yield Result(sentence, tone, rows, "StablePrompt's ranking", section, saved.get("agent_step"))


def _line(entry: Entry) -> tuple[str, str, str, str]:
    prompt = "(one for each input)" if entry["prompt"] is None else entry["prompt"]
    return _SOURCES[entry["source"]].capitalize(), _score(entry, "validation"), _score(entry, "test"), prompt


def _score(entry: Entry, split: str) -> str:
    score, unanswered = entry[split], entry.get("unanswered", {}).get(split)
    text = f"{score:.3f}" if score is not None else "no score" * (split == "validation")
    return text + (f" ({unanswered} unanswered)" if unanswered else "")


def _is_found(entry: Entry) -> bool:
    """Both agents' prompts are the search's. Where the agent itself is the product, the untrained one is a rival."""
    return entry["source"] == "search" or (entry["source"] == "frozen_agent" and entry["prompt"] is not None)


def _found(entries: list[Entry]) -> Entry | None:
    return next(filter(_is_found, entries), None)


def _sentence(entries: list[Entry]) -> tuple[str, Tone]:
    """The search's best prompt against the best of the others, on test rows too where there are any."""
    rivals = [entry for entry in entries if not _is_found(entry)]
    found, rival = _found(entries), rivals[0]
    if found is None or found["validation"] is None:
        return "The search found no prompt that could be scored.", "bad"

    def against(other: Entry, split: str) -> str:
        name = "using no prompt" if other["source"] == "no_prompt" else _SOURCES[other["source"]]
        return f"{name} on {split} rows: {_score(found, split)} against {_score(other, split)}."

    if any(each["validation"] is None and each["source"] != "frozen_agent" for each in rivals):
        return "Your own prompt, or using none, got too few answers to be compared with the search's.", "unsure"
    gap = round(found["validation"] - rival["validation"], 9)
    if entries[0] is not found or gap <= 0:  # the ranking gives a tie with the untrained agent to the search
        return f"The search {'lost to' if gap < 0 else 'did not beat'} {against(rival, 'validation')}", "bad"
    tested = max((each for each in rivals if each["test"] is not None), key=lambda each: each["test"], default=None)
    if tested is None or found["test"] is None:
        return f"The search beat {against(rival, 'validation')} No test rows confirm it.", "unsure"
    if (gap := round(found["test"] - tested["test"], 9)) <= 0:
        verb = "lost to" if gap < 0 else "only tied with"
        return f"The search ranked first, but {verb} {against(tested, 'test')}", "bad" if gap < 0 else "unsure"
    return f"The search beat {against(tested, 'test')}", "good"
