"""Step time of each method, as a ratio to the stock trainer's.

All trainers run at once on one model and optimizer, and take one step each per round in a shuffled order, so that a
change in the machine's speed meets them alike. The first round is left out. The stock trainer runs twice: the mean is
the baseline, and the difference shows the noise.

`within_step` is a second view, which that noise hardly touches: the step's time over the same step's time outside the
plugin's hooks. It misses what a plugin adds to the trainer's own pass.
"""

import argparse
import gc
import random
from collections.abc import Callable
from typing import Any

import greenlet
import torch
from transformers import Trainer, TrainerCallback

from hfplugins import EWCTrainer, LisaTrainer, Plugin, RandomVaccineTrainer, VaccineTrainer
from hfplugins.isolation import Patches
from hfplugins.lm.rows import Row

from . import record
from .usual import LossTermTrainer, TwoBackwardsTrainer, trainable
from .workload import arguments, build, load_model, now, random_rows

Variants = dict[str, dict[str, Any]]  # keywords of `build`, by name


class Timer(TrainerCallback):
    """Times each step, and then hands control back to `take_turns`."""

    def __init__(self, trainer: Trainer) -> None:
        self.seconds: list[float] = []
        self.in_hooks = 0.0
        self._start = now()
        for plugin in trainer.callback_handler.callbacks:
            for hook in ("choose_batches", "before_pass", "before_update", "after_update"):
                if isinstance(plugin, Plugin):
                    Patches().wrap(plugin, hook, self._timed)
        trainer.add_callback(self)

    def _timed(self, hook: Callable[..., Any], *args: Any) -> Any:
        start, result = now(), hook(*args)
        self.in_hooks += now() - start if self.seconds else 0
        return result

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self._start)
        greenlet.getcurrent().parent.switch()
        self._start = now()


def take_turns(trainers: list[Trainer]) -> None:
    """In one thread, since threads would each have an allocator and a pool of workers of their own."""
    runs, rng = [greenlet.greenlet(trainer.train) for trainer in trainers], random.Random(0)
    while not runs[0].dead:
        for run in rng.sample(runs, len(runs)):
            run.switch()
        gc.collect()
        gc.freeze()  # or a full collection would fall on one trainer's step
    gc.unfreeze()


def method_variants(side: list[Row]) -> Variants:
    lisa = {"alignment_dataset": side, "alignment_steps": 2, "finetune_steps": 8, "proximal_warmup": 0}
    return {
        "stock": {},
        "Lisa": {"cls": LisaTrainer, **lisa},
        "EWC": {"cls": EWCTrainer, "fisher_dataset": side[:1], "strength": 1.0},
        "Random Vaccine": {"cls": RandomVaccineTrainer, "variance": 0.01},
        "stock again": {},
        "Vaccine, every=10": {"cls": VaccineTrainer, "every": 10},
        "Vaccine": {"cls": VaccineTrainer},
        "Vaccine, two full backward passes": {"cls": TwoBackwardsTrainer},
        "Lisa, as a loss term": {"cls": LossTermTrainer},
        "EWC, as a loss term": {"cls": LossTermTrainer, "fisher_rows": side[:1]},
    }


def measure(
    choose: Callable[[list[Row]], Variants], lora: bool, steps: int, batch_size: int, length: int
) -> dict[str, Any]:
    variants = choose(random_rows(batch_size, length, length, seed=1))
    model = load_model(lora).to(arguments().device)
    optimizer = torch.optim.AdamW(trainable(model), lr=1e-5, fused=True)  # the trainer's default
    rows = random_rows((steps + 1) * batch_size, length, length)
    trainers = []
    for options in variants.values():
        args = arguments(max_steps=steps + 1, per_device_train_batch_size=batch_size, lr_scheduler_type="constant")
        trainers.append(build(model, args, rows, optimizers=(optimizer, None), **options))
    timers = dict(zip(variants, map(Timer, trainers), strict=True))
    take_turns(trainers)

    totals = {name: sum(timer.seconds[1:]) for name, timer in timers.items()}
    stock = (totals["stock"] + totals["stock again"]) / 2
    print(f"{'LoRA' if lora else 'Full fine-tuning'}: a stock step takes {stock / steps:.2f} s")
    figures = {}
    for name, timer in timers.items():
        ratios = {"ratio": round(totals[name] / stock, 3)}
        if timer.in_hooks:
            ratios["within_step"] = round(totals[name] / (totals[name] - timer.in_hooks), 3)
        print(f"  {name:36}{ratios}", flush=True)
        figures[name] = {**ratios, "seconds": " ".join(f"{t:.3f}" for t in timer.seconds[1:])}
    return figures


def main(choose: Callable[[list[Row]], Variants] = method_variants, name: str = "step_time") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10, choices=range(10, 101, 10), help="whole periods of ten")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    options = vars(parser.parse_args())
    figures = {"lora": measure(choose, True, **options), "all_weights": measure(choose, False, **options)}
    record.save(record.RESULTS / f"{name}.json", **options, **figures)


if __name__ == "__main__":
    main()
