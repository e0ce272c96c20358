"""The report's page."""

from collections.abc import Sequence

from ..page import Html, Tone, badge, render, table, tag
from .plots import plots
from .result import note
from .runs import Run, summary

_ARROW = "An arrow leads from the first figure that was logged to the last one of the weights that were kept."
_BADGES = {"bad": "fell short", "good": "succeeded", "unsure": "unclear", "plain": "no verdict"}


def page_of(runs: Sequence[Run]) -> str:
    if len(runs) == 1:
        (run,) = runs
        body = [*_sections(run, ""), *_figures(runs)]
        return render("report", run.results[0].sentence, run.results[0].tone, run.details, body)
    body = [tag("h2", "Results"), table(("Run", "Outcome", "Result"), map(_outcome, runs)), *_figures(runs)]
    body += [part for run in runs for part in _sections(run, f": {run.name}")]
    return render("report", *_headline(runs), [], body)


def _outcome(run: Run) -> tuple[str, Html, Html]:
    first, details = run.results[0], (tag("small", text) for text in run.details)
    return run.name, badge(_BADGES[first.tone], first.tone), tag("div", first.sentence, *details)


def _headline(runs: Sequence[Run]) -> tuple[str, Tone]:
    said: dict[Tone, str] = {"bad": "fell short", "unsure": "had no clear result"}
    for tone, words in said.items():
        if names := [run.name for run in runs if run.results[0].tone == tone]:
            return f"{len(names)} of {len(runs)} runs {words}: {', '.join(names)}.", tone
    return f"None of the {len(runs)} runs fell short in what it measured.", "plain"


def _sections(run: Run, suffix: str) -> list[Html]:
    return [part for each in run.results if each.section for part in (tag("h2", each.title + suffix), *each.section)]


def _figures(runs: Sequence[Run]) -> list[Html]:
    head, *rows = summary(runs, but_sections=True)
    if not rows:
        return []
    arrow = [note(_ARROW)] * any("→" in text for row in rows for text in row)
    return [tag("h2", "Training"), table(head, rows), *arrow, *plots(runs)]
