"""Compare ways of finding a prompt at equal calls of the target. A finished search is not repeated."""

import argparse
import json
import math
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hfplugins.checkpoints.checkpoint import write_json

from .. import record
from . import data, searches

OURS = "Frozen, raced"  # the default
WAYS: dict[str, Callable[[data.Splits, int], searches.Found]] = {
    "No prompt": lambda rows, seed: {"prompt": ""},
    "Gold": lambda rows, seed: {"prompt": rows.gold},
    "GEPA": searches.reflective,
    "Frozen, plain": partial(searches.stable_prompt, first_rows=16, text_only=True),
    OURS: searches.stable_prompt,
    "Trained": partial(searches.stable_prompt, train_agent=True, **searches.CHECKS),
}


def result(path: Path, way: str, rows: data.Splits, seed: int) -> dict[str, Any]:
    """The test score of what this way finds. Prompts may quote the data, so they stay in the run's folder."""
    if not path.exists():
        found = WAYS[way](rows, seed)
        outcomes = searches.target().score([(found["prompt"], each) for each in searches.examples(rows.test)])
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, found | {"test": round(100 * fmean(each.score for each in outcomes if each), 1)})
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "prompt"}


def show(results: dict[str, dict[str, list[dict[str, Any]]]]) -> None:
    scores = {way: [fmean(run["test"] for run in own[way]) for own in results.values()] for way in WAYS}
    print("| Task |", " | ".join(WAYS), "|")
    for task, row in zip(results, zip(*scores.values(), strict=True), strict=True):
        print(f"| {task} |", " | ".join(f"{score:.0f}" for score in row), "|")
    print("| Mean |", " | ".join(f"{fmean(own):.1f}" for own in scores.values()), "|")
    for way in [way for way in WAYS if way != OURS and len(results) > 1]:
        gaps = [ours - other for ours, other in zip(scores[OURS], scores[way], strict=True)]
        print(f"{OURS} less {way}: {fmean(gaps):+.1f} ± {stdev(gaps) / math.sqrt(len(gaps)):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prompts.tasks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of instruction_induction/")
    parser.add_argument("--runs", type=Path, default=Path("runs/prompts"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    tasks = data.TUNING + data.TESTING
    parser.add_argument("--only", nargs="+", choices=tasks, help="run these tasks and publish nothing")
    options = parser.parse_args()
    results = {
        task: {
            way: [
                result(options.runs / task / f"{way}-{seed}.json", way, data.load(options.data, task, seed), seed)
                for seed in options.seeds
            ]
            for way in WAYS
        }
        for task in options.only or data.TESTING
    }
    show(results)
    if not options.only:
        models = {"agent": searches.AGENT, "target": searches.TARGET, "dtype": record.DTYPE}
        settings = {**models, "gepa": version("gepa"), **searches.SETTINGS, **searches.CHECKS}
        record.save(record.RESULTS / "prompt_tasks.json", settings=settings, seeds=options.seeds, tasks=results)


main()
