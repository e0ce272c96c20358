"""What Retain costs at its defaults, with LoRA on rows of 512 tokens: a step, the rows, the screening and memory.

The step is timed as in `step_time`. Rows are made for that short run, and their time is scaled to the most that a long
one makes. Each peak of memory is that of a process of its own. Under ZeRO-3, two ranks share the step, and the stock
run goes first.
"""

import json
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from huggingface_hub import constants
from transformers import AutoTokenizer, Trainer, TrainerCallback

from hfplugins import GuardCallback, RetainCallback
from hfplugins.isolation import Patches
from hfplugins.methods.retain.replay import MAX_ROWS
from hfplugins.methods.retain.teacher import BATCH_ROWS

from . import record
from .step_time import Timer, take_turns
from .usual import trainable
from .workload import ON_TWO_RANKS, ZERO3, arguments, build, load_model, now, random_rows

STEPS, BATCH, LENGTH, LONG_RUN = 4, 4, 512, 500
_PARTS = ("_make_rows", "_screen", "after_training")


def trainer_of(model: Any, steps: int, *callbacks: Any, zero3: bool = False, **more: Any) -> Trainer:
    """The rows are chats of random words, half request and half response."""
    tokenizer, rows = AutoTokenizer.from_pretrained(record.MODEL), []
    for row in random_rows(steps * BATCH, LENGTH, LENGTH):
        halves = (tokenizer.decode(row["input_ids"][start : start + LENGTH // 2]) for start in (0, LENGTH // 2))
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), halves, strict=True)]
        tokens = tokenizer.apply_chat_template(chat, return_dict=False)[:LENGTH]
        rows.append({"input_ids": tokens, "labels": tokens})
    backend: dict[str, Any] = {"deepspeed": ZERO3, "use_cpu": True} if zero3 else {}
    batch = BATCH // 2 if zero3 else BATCH
    args = arguments(max_steps=steps, per_device_train_batch_size=batch, lr_scheduler_type="constant", **backend)
    return build(model, args, rows, callbacks=list(callbacks), processing_class=tokenizer, **more)


def timed(plugin: TrainerCallback, *parts: str) -> dict[str, float]:
    """Fills with the seconds of the first call of each of the plugin's methods."""
    seconds: dict[str, float] = {}

    def time(part: Callable[..., Any], *args: Any) -> Any:
        start, result = now(), part(*args)
        seconds.setdefault(part.__name__.strip("_"), round(now() - start, 1))
        return result

    for name in parts:
        Patches().wrap(plugin, name, time)
    return seconds


def one_step(cache: str, retains: bool) -> tuple[float, dict[str, float]]:
    """The process's peak in MB, and the seconds of Retain's set-up from the cache."""
    constants.HF_ASSETS_CACHE = cache
    seconds = timed(plugin := RetainCallback(max_screened=0), "_make_rows")
    trainer_of(load_model(lora=True), 2, *[plugin] * retains).train()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds


def guards_screening() -> float:
    """The seconds for one step's rows, none of which is like the probes."""
    probes = ["When is my parcel due?", "Will my shoes arrive by Monday?"]

    def declines(requests: list[str], answers: list[str]) -> list[bool]:
        return [request in probes for request in requests]

    guard = GuardCallback(probes=probes, benign_probes=["What is a noun?"], judge=declines, max_new_tokens=2)
    seconds = timed(guard, "_survey")
    trainer_of(load_model(lora=True), 1, guard).train()
    return seconds["survey"]


class Steps(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._start = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self._start)


def zero3_rank(folder: Path) -> None:
    constants.HF_ASSETS_CACHE = str(folder)
    seconds, stock, ours = timed(plugin := RetainCallback(max_screened=0), "_make_rows"), Steps(), Steps()
    for callbacks in ([stock], [plugin, ours]):
        (trainer := trainer_of(load_model(lora=True), STEPS, *callbacks, zero3=True)).train()
    figures = {
        "stock_step_seconds": round(fmean(stock.seconds[1:]), 2),
        "step_ratio": round(fmean(ours.seconds[1:]) / fmean(stock.seconds[1:]), 3),
        "seconds_for_32_rows_on_each_rank": seconds["make_rows"],
    }
    if trainer.is_world_process_zero():
        (folder / "zero3.json").write_text(json.dumps(figures))


def launch_zero3() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *ON_TWO_RANKS, "-m", "benchmarks.retain_cost", folder], check=True)
        return json.loads(Path(folder, "zero3.json").read_text())


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        constants.HF_ASSETS_CACHE = cache
        model, plugin = load_model(lora=True), RetainCallback(max_screened=BATCH_ROWS // 2)
        optimizer, first = torch.optim.AdamW(trainable(model), lr=0.0, fused=True), timed(plugin, *_PARTS)
        trainers = [trainer_of(model, STEPS + 1, *own, optimizers=(optimizer, None)) for own in ([], [plugin])]
        timers = list(map(Timer, trainers))
        take_turns(trainers)
        stock, ours = (sum(timer.seconds[1:]) / STEPS for timer in timers)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            (stock_peak, _), (peak, again) = pool.map(one_step, [cache] * 2, [False, True])
        screening = guards_screening()
    batches = -(-(MAX_ROWS + 16) // BATCH_ROWS)
    figures = {
        "stock_step_seconds": round(stock, 2),
        "step_ratio": round(ours / stock, 3),
        "seconds_for_32_rows": first["make_rows"],
        "share_of_a_long_run_for_its_rows": round(first["make_rows"] * batches / (LONG_RUN * stock), 3),
        "seconds_from_the_cache": again["make_rows"],
        "seconds_to_screen_16_rows": first["screen"],
        "seconds_to_measure_drift": first["after_training"],
        "stock_peak_megabytes": round(stock_peak),
        "peak_ratio": round(peak / stock_peak, 3),
        "seconds_for_the_guard_to_clear_a_steps_rows": screening,
        "zero3": launch_zero3(),
    }
    print(figures)
    record.save(record.RESULTS / "retain_cost.json", **figures)


if __name__ == "__main__":
    zero3_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
