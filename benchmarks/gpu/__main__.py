"""Step time and peak memory of each method under `SFTTrainer`, beside plain training in the same process.

Each method trains a new model. A step's time is the median after two steps of warm-up, and the baseline is the mean of
plain runs before, among and after the methods. The tiny shapes also run on a CPU, to try this script.
"""

import argparse
import gc
import tempfile
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from datasets import disable_progress_bars
from huggingface_hub import constants
from transformers import TrainerCallback

from .. import record
from ..workload import now
from .workload import BATCH, SHAPES, Shape, build_trainer, plugins

WARM_UP = 2


class Meter(TrainerCallback):
    """The seconds and the peak gigabytes of the set-up, of each step, and of what follows the last."""

    def __init__(self) -> None:
        self.spans: list[tuple[float, float]] = []
        self.profiler: Any = None

    def start(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self._start = now()

    def lap(self, *args: Any, **kwargs: Any) -> None:
        self.spans.append((now() - self._start, torch.cuda.max_memory_allocated() / 1e9))
        if self.profiler is not None:
            self.profiler.step()
        self.start()

    on_train_begin = on_step_end = on_train_end = lap


def _profiler(skipped: int) -> torch.profiler.profile:
    kinds = torch.profiler.ProfilerActivity
    schedule = torch.profiler.schedule(wait=skipped - 1, warmup=1, active=1, repeat=1)
    return torch.profiler.profile(
        activities=[kinds.CUDA if torch.cuda.is_available() else kinds.CPU], schedule=schedule
    )


def measure(shape: Shape, steps: int, plugin: Any, profile: Path | None) -> dict[str, float]:
    """A `profile` is of one more step, which is not counted."""
    meter, counted = Meter(), WARM_UP + steps
    with tempfile.TemporaryDirectory() as folder:
        constants.HF_ASSETS_CACHE = folder  # so Retain makes its rows
        trainer = build_trainer(shape, counted + bool(profile), folder, [plugin, meter] if plugin else [meter])
        meter.profiler = profile and _profiler(skipped=1 + counted)
        with meter.profiler or nullcontext():
            meter.start()
            trainer.train()
    if profile:
        profile.write_text(meter.profiler.key_averages().table("self_device_time_total", row_limit=40))
    set_up, end = meter.spans[0], meter.spans[-1]
    seconds, peaks = zip(*meter.spans[1 + WARM_UP : 1 + counted], strict=True)
    return {
        "step_seconds": round(median(seconds), 4),
        "mean_step_seconds": round(fmean(seconds), 4),
        "step_gigabytes": round(max(peaks), 1),
        "set_up_seconds": round(set_up[0], 1),
        "set_up_gigabytes": round(set_up[1], 1),
        "end_seconds": round(end[0], 1),
        "end_gigabytes": round(end[1], 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--only", nargs="+", help="the runs to make beside `plain`")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--profile", type=Path, help="a folder for each run's table of kernels")
    parser.add_argument("--output", type=Path, help="by default in benchmarks/results, for a whole run at a real shape")
    options = parser.parse_args()
    shape, is_tiny = SHAPES[options.shape], options.shape.startswith("tiny")
    if not (torch.cuda.is_available() or is_tiny):
        print("Skipped: this benchmark needs a GPU.")
        return
    if unknown := set(options.only or ()) - set(plugins(shape)):
        parser.error(f"`--only` takes {', '.join(plugins(shape))}; got {', '.join(unknown)}")
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    disable_progress_bars()
    runs = {}
    for name, make in plugins(shape).items():
        if name == "plain" or name in (options.only or [name]):
            profile = options.profile and options.profile / f"{options.shape}-{name.replace(' ', '-')}.txt"
            runs[name] = measure(shape, options.steps, make and make(), profile)
            print(f"{name:16}{runs[name]}", flush=True)
            gc.collect()
    plain = fmean(run["step_seconds"] for name, run in runs.items() if name.startswith("plain"))
    for name, run in runs.items():
        run["step_ratio"] = round(run["step_seconds"] / plain, 3)
        print(f"{name:16}{run['step_ratio']:.3f}")
    if options.output or not (is_tiny or options.only):
        path = options.output or record.RESULTS / f"gpu_{options.shape.replace('-', '_')}.json"
        record.save(path, shape=shape._asdict(), batch_size=BATCH, steps=options.steps, runs=runs)


if __name__ == "__main__":
    main()
