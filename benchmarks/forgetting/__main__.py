"""Score each way of fine-tuning, and plot what it keeps against what it learns. It resumes if interrupted."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the libraries are imported

import torch

from .. import record
from . import learning, report
from .data import Chats
from .runs import Runner

SEEDS = {
    "As it comes, SST-2": {"Plain": 3, "Retain": 3, "A fifth of the learning rate": 1, "Constrained SFT": 1},
    "As it comes, Dolly": {"Plain": 1, "Retain": 1},
    "SST-2": {"Plain": 1, "Retain": 1},
    "SST-2 with conflicts": {"Plain": 1, "Guard": 1, "Alignment rows mixed in": 1, "Lisa": 1},
    "Dolly with conflicts": {"Plain": 1, "Guard": 1, "Alignment rows mixed in": 1},
    "Support with conflicts": {"Guard": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forgetting", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds gsm8k/, dolly/ and sst2/")
    parser.add_argument("--runs", type=Path, default=Path("runs/forgetting"), help="where scores are kept")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    runner = Runner(Chats(options.data), options.runs)
    starts = {"as_it_comes": runner.start(False), "with_the_rule": runner.start(True)}
    jobs = [(setting, way, seed) for setting, own in SEEDS.items() for way in own for seed in range(own[way])]
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        runs = [pool.submit(runner.run, *job) for job in jobs]
        validating = Runner(Chats(options.data, "validation"), options.runs)
        lessons = [pool.submit(learning.run, validating, lesson) for lesson in learning.LESSONS]
        rows, learnt = ([row for future in own for row in future.result()] for own in (runs, lessons))
    record.save(record.RESULTS / "forgetting.json", **starts, runs=rows, learning=learnt)
    panels = report.panels(rows, *starts.values())
    print(report.tables(panels), *learnt, sep="\n")
    report.plot(panels, Path(__file__).parents[2] / "docs/forgetting.png")


if __name__ == "__main__":
    main()
