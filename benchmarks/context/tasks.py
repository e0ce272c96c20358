"""Context Tuning against its baselines, with GPT-2 on MetaICL tasks. A finished run is not repeated."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from .. import record
from .data import task_names
from .runs import Run, measure

TEST_SPLITS, VALIDATION_SPLIT = (13, 21), 42
SHORT = ("poem_sentiment", "qasc", "commonsense_qa", "openbookqa", "superglue-copa")
# The tasks to choose on, the steps, and the rates, which are tried at the first of the steps.
# A step of CT-Prompt costs as much as ten of the others, so it gets few.
GRIDS = {
    "kv": (SHORT, (20, 10, 40), (3e-3, 1e-2, 3e-2, 1e-1)),
    "prefix": (SHORT, (20, 10, 40), (3e-3, 1e-2, 3e-2, 1e-1)),
    "prompt": (SHORT[:2], (4,), (3e-3, 1e-2, 3e-2)),
}
CHOSEN = {"kv": (20, 1e-2), "prefix": (20, 3e-3), "prompt": (4, 1e-2)}  # by `--choose`
ABLATIONS, ABLATED = ("no_dropout", "no_leave_one_out", "no_masks"), SHORT[:3]

Setting = tuple[int, float]  # steps and learning rate


class Study:
    """Each run takes one core."""

    def __init__(self, data: Path, folder: Path, workers: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.tasks = task_names(data)
        self._measure = partial(measure, data, folder)
        self._pool = ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))

    def choose(self, method: str) -> Setting:
        tasks, (first, *steps), rates = GRIDS[method]
        score = partial(self._validated, method, tasks)
        setting = max(((first, rate) for rate in rates), key=score)
        return max(((count, setting[1]) for count in (first, *steps)), key=score)

    def tested(self, method: str, tasks: Sequence[str], setting: Setting = (0, 0.0)) -> dict[str, Any]:
        splits = TEST_SPLITS[:1] if method == "zero_shot" else TEST_SPLITS  # the splits share their test file
        runs = [Run("test", method, task, split, *setting) for task, split in product(tasks, splits)]
        figures = iter(self._pool.map(self._measure, runs))
        return {task: {split: next(figures) for split in splits} for task in tasks}

    def _validated(self, method: str, tasks: Sequence[str], setting: Setting) -> float:
        runs = [Run("validation", method, task, VALIDATION_SPLIT, *setting) for task in tasks]
        score = fmean(each["score"] for each in self._pool.map(self._measure, runs))
        print(f"{method}, {setting}: {score:.1f}", flush=True)
        return score


def show(results: dict[str, Any], tasks: Sequence[str], methods: Sequence[str]) -> None:
    def row(name: str, tasks: Sequence[str], key: str) -> None:
        means = (fmean(each[key] for task in tasks for each in results[method][task].values()) for method in methods)
        print(f"| {name} |", " | ".join(f"{mean:.1f}" for mean in means), "|")

    print("\n| Task |", " | ".join(methods), "|")
    for task in tasks:
        row(task, [task], "score")
    row("Mean", tasks, "score")
    row("Training, core-seconds", tasks, "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context.tasks", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of MetaICL tasks")
    parser.add_argument("--runs", type=Path, default=Path("runs/context"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--choose", action="store_true", help="search the steps and learning rates first")
    options = parser.parse_args()
    study = Study(options.data, options.runs, options.workers)
    chosen = {method: study.choose(method) for method in GRIDS} if options.choose else CHOSEN
    results = {method: study.tested(method, study.tasks) for method in ("zero_shot", "icl")}
    results |= {method: study.tested(method, study.tasks, setting) for method, setting in chosen.items()}
    results |= {method: study.tested(method, ABLATED, chosen["kv"]) for method in ABLATIONS}
    show(results, study.tasks, ("zero_shot", "icl", "prefix", "prompt", "kv"))
    show(results, ABLATED, ("icl", "kv", *ABLATIONS))
    record.save(record.RESULTS / "context_tasks.json", chosen=chosen, test=results)


if __name__ == "__main__":
    main()
