"""Step time of each method, as a ratio to the stock trainer's.

All trainers run at once on one model and optimizer, and take one step each in turn, so that a change in the
machine's speed meets them alike. The first step of each is left out.
"""

import argparse
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from hfplugins import EWCTrainer, LisaTrainer, RandomVaccineTrainer, VaccineTrainer

from . import record
from .usual import LossTermTrainer, TwoBackwardsTrainer, trainable
from .workload import arguments, build, load_model, now, random_rows


class Turns(TrainerCallback):
    """Lets one trainer step while the others wait, and times its steps."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.turn = threading.Semaphore(0)
        self.next = self

    def run(self, trainer: Trainer) -> None:
        self.turn.acquire()
        self._start = now()
        try:
            trainer.train()
        finally:
            self.next.turn.release(trainer.args.max_steps + 1)  # after an error, the rest must not wait for this one

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(now() - self._start)
        self.next.turn.release()
        self.turn.acquire()
        self._start = now()


def measure(lora: bool, steps: int, batch_size: int, length: int) -> dict[str, Any]:
    side = random_rows(batch_size, length, length, seed=1)
    lisa = {"alignment_dataset": side, "alignment_steps": 2, "finetune_steps": 8, "proximal_warmup": 0}
    variants: dict[str, dict[str, Any]] = {
        "stock": {},
        "Lisa": {"cls": LisaTrainer, **lisa},
        "EWC": {"cls": EWCTrainer, "fisher_dataset": side[:1], "strength": 1.0},
        "Random Vaccine": {"cls": RandomVaccineTrainer, "variance": 0.01},
        "Vaccine, every=10": {"cls": VaccineTrainer, "every": 10},
        "Vaccine": {"cls": VaccineTrainer},
        "Vaccine, two full backward passes": {"cls": TwoBackwardsTrainer},
        "Lisa, as a loss term": {"cls": LossTermTrainer},
        "EWC, as a loss term": {"cls": LossTermTrainer, "fisher_rows": side[:1]},
    }
    model = load_model(lora).to(arguments().device)
    optimizer = torch.optim.AdamW(trainable(model), lr=1e-5, fused=True)  # the trainer's default
    rows = random_rows((steps + 1) * batch_size, length, length)
    turns = [Turns() for _ in variants]
    trainers = []
    for index, options in enumerate(variants.values()):
        turns[index - 1].next = turns[index]
        args = arguments(max_steps=steps + 1, per_device_train_batch_size=batch_size, lr_scheduler_type="constant")
        trainers.append(build(model, args, rows, optimizers=(optimizer, None), callbacks=[turns[index]], **options))
    turns[0].turn.release()
    with ThreadPoolExecutor(len(turns)) as pool:
        list(pool.map(Turns.run, turns, trainers))

    seconds = {name: timer.seconds[1:] for name, timer in zip(variants, turns, strict=True)}
    stock = sum(seconds["stock"])
    print(f"{'LoRA' if lora else 'All weights'}: a stock step takes {stock / steps:.2f} s")
    for name, times in seconds.items():
        print(f"  {name:36}{sum(times) / stock:.3f}", flush=True)
    return {
        name: {"ratio": round(sum(times) / stock, 3), "seconds": " ".join(f"{t:.3f}" for t in times)}
        for name, times in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20, choices=range(10, 101, 10), help="whole periods of ten")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    options = vars(parser.parse_args())
    figures = {"lora": measure(True, **options), "all_weights": measure(False, **options)}
    record.save(record.RESULTS / "step_time.json", **options, **figures)


if __name__ == "__main__":
    main()
