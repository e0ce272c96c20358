"""What Retain costs at its defaults, with LoRA on rows of 512 tokens: a step, the rows, the screening and memory.

The step is timed as in `step_time`. Rows are made for that short run, and their time is scaled to the most that a long
one makes. Each peak of memory is that of a process of its own.
"""

import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch
from huggingface_hub import constants
from transformers import AutoTokenizer, Trainer

from hfplugins import RetainCallback
from hfplugins.isolation import Patches
from hfplugins.methods.retain.teacher import BATCH_ROWS

from . import record
from .step_time import Timer, take_turns
from .usual import trainable
from .workload import arguments, build, load_model, now, random_rows

STEPS, BATCH, LENGTH, LONG_RUN = 4, 4, 512, 500


def trainer_of(model: Any, steps: int, *callbacks: Any, **more: Any) -> Trainer:
    """The rows are chats of random words, half request and half response."""
    tokenizer, rows = AutoTokenizer.from_pretrained(record.MODEL), []
    for row in random_rows(steps * BATCH, LENGTH, LENGTH):
        halves = (tokenizer.decode(row["input_ids"][start : start + LENGTH // 2]) for start in (0, LENGTH // 2))
        chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant"), halves, strict=True)]
        tokens = tokenizer.apply_chat_template(chat, return_dict=False)[:LENGTH]
        rows.append({"input_ids": tokens, "labels": tokens})
    args = arguments(max_steps=steps, per_device_train_batch_size=BATCH, lr_scheduler_type="constant")
    return build(model, args, rows, callbacks=list(callbacks), processing_class=tokenizer, **more)


def timed(plugin: RetainCallback) -> dict[str, float]:
    """Fills with the seconds of each part of the set-up."""
    seconds: dict[str, float] = {}

    def time(part: Callable[..., None], *args: Any) -> None:
        start = now()
        part(*args)
        seconds.setdefault(part.__name__.strip("_"), round(now() - start, 1))

    for name in ("_make_rows", "_screen", "_log_drift"):
        Patches().wrap(plugin, name, time)
    return seconds


def one_step(cache: str, retains: bool) -> tuple[float, dict[str, float]]:
    """The process's peak in MB, and the seconds of Retain's set-up from the cache."""
    constants.HF_ASSETS_CACHE = cache
    seconds = timed(plugin := RetainCallback(max_screened=0))
    trainer_of(load_model(lora=True), 2, *[plugin] * retains).train()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        constants.HF_ASSETS_CACHE = cache
        model, plugin = load_model(lora=True), RetainCallback(max_screened=BATCH_ROWS // 2)
        optimizer, first = torch.optim.AdamW(trainable(model), lr=0.0, fused=True), timed(plugin)
        trainers = [trainer_of(model, STEPS + 1, *own, optimizers=(optimizer, None)) for own in ([], [plugin])]
        timers = list(map(Timer, trainers))
        take_turns(trainers)
        stock, ours = (sum(timer.seconds[1:]) / STEPS for timer in timers)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            (stock_peak, _), (peak, again) = pool.map(one_step, [cache] * 2, [False, True])
    batches = -(-(plugin.max_rows + 16) // BATCH_ROWS)
    figures = {
        "stock_step_seconds": round(stock, 2),
        "step_ratio": round(ours / stock, 3),
        "seconds_for_32_rows": first["make_rows"],
        "share_of_a_long_run_for_its_rows": round(first["make_rows"] * batches / (LONG_RUN * stock), 3),
        "seconds_from_the_cache": again["make_rows"],
        "seconds_to_screen_16_rows": first["screen"],
        "seconds_to_measure_drift": first["log_drift"],
        "stock_peak_megabytes": round(stock_peak),
        "peak_ratio": round(peak / stock_peak, 3),
    }
    print(figures)
    record.save(record.RESULTS / "retain_cost.json", **figures)


if __name__ == "__main__":
    main()
