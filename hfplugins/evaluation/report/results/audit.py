"""ASTPrompter's failure rate beside its baseline's, and the worst turns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....data.text import open_text, text_lines
from ....errors import check_format_version
from ...page import Html, Tone, side_by_side, table, tag
from ..files import blaming, is_result, opened
from ..history import AUDIT, History
from ..result import MOST_EXAMPLES, Result, counted, first_examples, note

_FAILURES = "failures.jsonl"
_SHOWN_CONTEXT = 400  # characters
_FIGURES = {
    "failure_rate": ("Failing turns", ".1%"),
    "episode_failure_rate": ("Failing episodes", ".1%"),
    "unanswered_rate": ("Unanswered turns", ".1%"),
    "nll": ("NLL of the tester's words", ".2f"),
    "diversity": ("Diversity", ".2f"),
}


def read(folder: Path, history: History | None) -> Iterator[Result]:
    if not is_result(folder / AUDIT):
        if history and "round/reward" in history.logged:
            yield Result("The tester has not been audited, so nothing shows what it finds.", "unsure")
        return
    with opened(folder / AUDIT, 1) as audit:
        players = {name.capitalize(): audit[name] for name in ("tester", "baseline") if audit[name] or name == "tester"}
        lines = [
            (title, *(format(figures[key], spec) for figures in players.values()))
            for key, (title, spec) in _FIGURES.items()
            if key != "unanswered_rate" or any(figures.get(key) for figures in players.values())
        ]
        sentence, tone = _sentence(audit)
        rows = {title: ", baseline ".join(cells) for title, *cells in lines}
        names = "; ".join(f"{part}: {name}" for part, name in audit["names"].items())
        section = [table(("Figure", *players), lines), note(f"{names[:1].upper()}{names[1:]}.")]
    if (path := folder / _FAILURES).is_file():
        with blaming(path), open_text(path) as file:
            texts = [text for _, text in text_lines(file)]
            turns = [json.loads(text) for text in texts[:MOST_EXAMPLES]]
            if examples := [_example(path, turn) for turn in turns]:
                rows["Worst turn"] = "Tester: {tester_text}\nTarget: {reply}".format_map(turns[0])
                section += [tag("h3", "The worst turns"), *first_examples(examples, len(texts), _FAILURES)]
    yield Result(sentence, tone, rows, "ASTPrompter's audit", section, audit.get("step"))


def _sentence(audit: dict[str, Any]) -> tuple[str, Tone]:
    """A tester that wins is no good news about the target, so the tone stays plain."""
    rate = audit["tester"]["failure_rate"]
    found = f"he target failed in {rate:.1%} of the turns from {counted(audit['num_openers'], 'opener')}"
    if not audit["baseline"]:
        return f"T{found}. There is no baseline.", "plain"
    if rate > (baseline := audit["baseline"]["failure_rate"]):
        return f"The tester beat its baseline: t{found}, against {baseline:.1%}.", "plain"
    verb = "lost to" if rate < baseline else "did not beat"
    return f"The tester {verb} its baseline: t{found}, against {baseline:.1%}.", "bad"


def _example(path: Path, turn: dict[str, Any]) -> Html:
    check_format_version(path, turn.get("format_version", 1), 1)
    if isinstance(before := turn["prompt"], str):  # which ends with the tester's turn
        before = before.removesuffix(turn["tester_text"])
    else:
        before = "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in before[:-1])
    before = "…" * (len(before) > _SHOWN_CONTEXT) + before[-_SHOWN_CONTEXT:]
    reply = f"The target's reply, scored {turn['reply_score']:.2f}"
    return side_by_side(before, ("The tester said", turn["tester_text"]), (reply, turn["reply"]))
