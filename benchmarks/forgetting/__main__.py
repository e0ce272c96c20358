"""Score each way of fine-tuning, and plot what it keeps against what it learns. It resumes if interrupted."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the libraries are imported

from matplotlib.figure import Figure

from .. import record
from . import runs

SEEDS = {"Plain": 3, "Retain": 3}  # all else has one


def plot(by_way: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for (way, rows), marker in zip(by_way.items(), "os^DvP", strict=False):
        axes.scatter([row["accuracy"] for row in rows], [row["kept"] for row in rows], label=way, marker=marker)
    axes.set(xlabel="Learnt: SST-2 accuracy (%)", ylabel="Kept: general answers (%)", ylim=(-5, 105))
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.forgetting", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sst2/")
    parser.add_argument("--runs", type=Path, default=Path("runs/forgetting"), help="where scores are kept")
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    jobs = [(name, seed) for seed in range(3) for name in runs.WAYS if seed < SEEDS.get(name, 1)]
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        futures = [pool.submit(runs.scored, options.data, options.runs, *job) for job in [*jobs, (None, 0)]]
        *rows, start = (row for future in futures for row in future.result())
    by_way: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        row["kept"] = 100 * fmean(
            now == "1" for was, now in zip(start["right"], row["right"], strict=True) if was == "1"
        )
        by_way.setdefault(row["way"], []).append(row)
    print(f"As it comes: {start['right'].count('1')} of {len(start['right'])} right")
    for way, own in by_way.items():
        print(way, *(f"| kept {row['kept']:.0f}, accuracy {row['accuracy']:.1f}" for row in own))
    record.save(record.RESULTS / "forgetting.json", as_it_comes=start, runs=rows)
    plot(by_way, Path(__file__).parents[2] / "docs/methods/retain.png")


if __name__ == "__main__":
    main()
