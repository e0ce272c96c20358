"""The tasks of the prompt search, which are those where the target does better with the gold instruction than none."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

TUNING = ("first_word_letter", "implicatures", "translation_en-de")  # every setting is chosen on these
TESTING = (
    *("antonyms", "object_counting", "orthography_starts_with", "sentiment", "sports_understanding"),
    *("translation_en-es", "translation_en-fr", "word_in_context"),
)
VALIDATION_ROWS = 24

Rows = list[dict[str, Any]]


class Splits(NamedTuple):
    train: Rows
    validation: Rows
    test: Rows
    gold: str


def load(data: Path, task: str, seed: int) -> Splits:
    """Every task is posed as generation, so the target must also find the form of the answer."""
    root = data / "instruction_induction"
    gold = {row["task"]: row["annotations"][2] for row in _read(root / "annotations.jsonl")}
    big_bench = {row["task"]: row["task_prefix"].strip() for row in _read(root / "bigbench/tasks.jsonl")}
    folder = root / ("bigbench" if task in big_bench else "tasks") / task
    rows, test = (
        [{key: row[key] for key in ("input", "output", "answers")} for row in _read(folder / f"{name}.jsonl")]
        for name in ("induce", "execute")
    )
    random.Random(seed).shuffle(rows)
    return Splits(rows[VALIDATION_ROWS:], rows[:VALIDATION_ROWS], test, (gold | big_bench)[task])


def _read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
