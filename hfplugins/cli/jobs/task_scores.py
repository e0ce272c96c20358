"""The files in which Context Tuning's recipe leaves a task's results, and the table of all tasks."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table

from ...checkpoints import checkpoint
from ...context_tuning.scores import FORMAT_VERSION, SCORES, describe
from ...errors import check_format_version
from ...messages import cell, explained
from .few_shot import FewShot

PREDICTIONS = "predictions.json"
_WAYS = {"zero_shot": "Zero-shot", "icl": "ICL", "tuned": "Tuned"}


def write_results(folder: Path, task: FewShot, cuts: dict[str, list[bool]], outputs: dict[str, Any]) -> None:
    """Write a task's two files. `cuts` says which rows were cut, and `outputs` has each way's predictions."""
    head = {"format_version": FORMAT_VERSION, "task": task.task, "split": task.split}
    shown = [{"row": r.number, "cut": cut} for r, cut in zip(task.demonstrations, cuts["demonstrations"], strict=True)]
    rows = [
        {"row": row.number, "cut": cuts["test"][place], "input": row.input, "output": row.output}
        | {way: output.predictions[place] for way, output in outputs.items()}
        for place, row in enumerate(task.test)
    ]
    checkpoint.write_json(folder / PREDICTIONS, head | {"demonstrations": shown, "rows": rows})
    scores = {way: {k.removeprefix("test_"): v for k, v in each.metrics.items()} for way, each in outputs.items()}
    checkpoint.write_json(folder / SCORES, head | describe(scores, len(rows)))


def _read_scores(path: Path) -> dict[str, Any]:
    with explained(f"Cannot read {path}; delete its folder to run that task again", OSError, ValueError, KeyError):
        version = (scores := json.loads(path.read_bytes()))["format_version"]
    check_format_version(path, version, FORMAT_VERSION)
    return scores


def show_scores(folders: list[Path]) -> None:
    results = [_read_scores(folder / SCORES) for folder in folders]
    table, by_task = Table("Task", "Split", "Rows", "Metric", *_WAYS.values()), defaultdict(list)
    for each in results:
        by_task[each["task"]].append(scores := [100 * each[way][each["metric"]] for way in _WAYS])
        cells = (each[key] for key in ("task", "split", "num_rows", "metric"))
        notes = (f" ({count} unanswered)" if (count := each[way].get("unanswered")) else "" for way in _WAYS)
        table.add_row(*map(cell, cells), *map("{:.1f}{}".format, scores, notes))
    if len(results) > 1:
        means = [list(map(fmean, zip(*own, strict=True))) for own in by_task.values()]
        table.add_row("Mean of tasks", "", "", "", *(f"{fmean(column):.1f}" for column in zip(*means, strict=True)))
    if results:
        Console().print(table)
