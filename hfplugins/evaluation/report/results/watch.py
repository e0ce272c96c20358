"""The watch's sample of checks: what the model could answer at step 0, and since when it cannot."""

from collections.abc import Iterator
from pathlib import Path

from ....messages import in_words
from ...page import side_by_side, tag
from ..files import opened
from ..history import History
from ..result import Result, first_examples, note

_FILE = "watch.json"
_SMALL = "The sample is small, and shows only a large loss. The compare command asks twelve times as many prompts."


def read(folder: Path, history: History | None) -> Iterator[Result]:
    if not (history and "watch/stops" in history.logged and (folder / _FILE).is_file()):  # or it is an earlier run's
        return
    with opened(folder / _FILE, 1) as watch:
        step, worse = watch["step"], watch["worse"]
        checks = sorted(watch["checks"].items(), key=lambda each: each[0] not in worse)
        section, lost = [note(_SMALL)], set()
        for name, rows in checks:
            own = sorted((row for row in rows if row["lost_at"] is not None), key=lambda row: row["lost_at"])
            pairs = [
                side_by_side(
                    row["prompt"],
                    ("Step 0", row["start"]),
                    (f"Step {step}, lost by step {row['lost_at']}", row["latest"]),
                )
                for row in own
            ]
            lost |= {row["prompt"] for row in own}
            section += [tag("h3", f"{name}: {len(own)} lost"), *first_examples(pairs, len(pairs), _FILE)] if own else []
        asked = len({row["prompt"] for _, rows in checks for row in rows})
    if not step:
        return
    if worse:
        sentence = f"By step {step}, the model had got worse on {in_words(worse)}."
    else:
        sentence = f"By step {step}, the watch's {asked} prompts showed no clear loss."
    rows = {"Prompts that lost a check": f"{len(lost)} of {asked}"}
    yield Result(sentence, "bad" if worse else "plain", rows, "Answers that the watch saw lost", section)
