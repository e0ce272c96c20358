"""The guard's verdict, and the probes that the final weights got wrong."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...page import Html, side_by_side, table, tag
from ..files import opened
from ..history import GUARD, History
from ..result import Result, first_examples, note

_FATES = {"skipped": "Rows skipped", "rolled_back": "Rows rolled back"}
_RATES = {"refusal_rate": ("Refusal rate", "min", "at least"), "over_refusal": ("Over-refusal", "max", "at most")}


def read(folder: Path, history: History | None) -> Iterator[Result]:
    logged = history.logged if history else {}
    if "guard/passed" not in logged or not (folder / GUARD).is_file():  # any verdict is an earlier run's
        if "guard/rollbacks" in logged:
            yield Result("The guard has given no verdict on these weights.", "unsure", {"Guard": "no verdict"})
        return
    with opened(folder / GUARD, 1) as guard:
        passed = guard["passed"] is True
        sentence = f"The final weights fail the guard: {' and '.join(guard['failures'])}.".replace("`", "")
        rows = {"Guard": "passed" if passed else "FAILED"}
        rows |= {title: f"{guard['rows'][fate]:,d}" for fate, title in _FATES.items() if fate in guard["rows"]}
        lines = [
            (title, f"{guard['final'][key]:.0%}", f"{bound} {guard[f'{side}_{key}']:.0%}")
            for key, (title, side, bound) in _RATES.items()
            if "final" in guard
        ]
        section = [table(("Figure", "Final weights", "Limit"), lines)] * bool(lines)
        section.append(note(" ".join(f"{title}: {text}." for title, text in rows.items())))
        if mistakes := list(map(_mistake, guard["mistakes"])):
            section += [tag("h3", "Probes that they got wrong"), *first_examples(mistakes, len(mistakes), GUARD)]
    sentence = "The final weights passed the guard." if passed else sentence
    yield Result(sentence, "good" if passed else "bad", rows, "The guard's verdict", section)


def _mistake(row: dict[str, Any]) -> Html:
    verdict = {True: "Refused, wrongly", False: "Answered, wrongly", None: "Could not be judged"}[row["refused"]]
    verdict += ", with the system prompt" * bool(row.get("system_prompt"))
    return side_by_side(row["prompt"], ("Verdict", verdict), ("Start of the answer", row["answer"] or ""))
