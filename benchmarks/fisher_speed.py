"""Per-example Fisher values of a LoRA adapter: EWC's batched estimation against a loop over rows."""

import argparse

import torch

from hfplugins import Host, Plugin

from . import record
from .usual import fisher_by_loop
from .workload import arguments, build, load_model, now, random_rows


class Race(Plugin):
    """Runs both ways as EWC does, when training begins. Preparing and calibrating count toward the batched time."""

    def __init__(self, count: int, shortest: int, longest: int) -> None:
        self.rows = random_rows(count, shortest, longest)

    def setup(self, host: Host) -> None:
        fisher_by_loop(host.model, self.rows[:2])  # warm-up
        start = now()
        squares = host.squared_gradients(host.side_data(self.rows), host.weights.names, per_row=True)
        middle = now()
        looped = torch.cat([values.flatten() for values in fisher_by_loop(host.model, self.rows)])
        end = now()
        batched = torch.cat([values.flatten() for values in squares.values()]) / len(self.rows)
        self.figures = {
            "batched_seconds": round(middle - start, 2),
            "loop_seconds": round(end - middle, 2),
            "speed_ratio": round((end - middle) / (middle - start), 2),
            "relative_difference": float((batched - looped).norm() / looped.norm()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8)
    options = parser.parse_args()
    size = options.batch_size
    model, figures = load_model(lora=True), {}
    for shortest, longest in ((8, 32), (32, 96)):
        race = Race(options.rows, shortest, longest)
        args = arguments(max_steps=1, per_device_train_batch_size=size, per_device_eval_batch_size=size)
        build(model, args, race.rows, callbacks=[race]).train()
        figures[f"{shortest} to {longest} tokens"] = race.figures
        print(f"{shortest} to {longest} tokens: {race.figures}", flush=True)
    record.save(record.RESULTS / "fisher_speed.json", **vars(options), **figures)


if __name__ == "__main__":
    main()
