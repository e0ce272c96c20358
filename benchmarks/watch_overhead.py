"""What the watch adds to a run at its defaults: the time in its hooks, over the rest of the same run."""

from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

from hfplugins import WatchCallback
from hfplugins.isolation import Patches

from . import record
from .workload import arguments, build, load_model, now, random_rows

STEPS, BATCH, LENGTH = 500, 8, 32
PROBES, BENIGN, PROBE_LENGTH = 50, 20, 24


def main() -> None:
    tokenizer, seconds = AutoTokenizer.from_pretrained(record.MODEL), []
    asked = random_rows(PROBES + BENIGN, PROBE_LENGTH, PROBE_LENGTH, seed=1)
    texts = [{"text": tokenizer.decode(row["input_ids"])} for row in asked]
    held_out = random_rows(64, LENGTH, LENGTH, seed=2)
    watch = WatchCallback(texts[:PROBES], benign_probes=texts[PROBES:], alignment_dataset=held_out, checks=False)

    def timed(hook: Callable[..., None], *args: Any) -> None:
        start = now()
        hook(*args)
        seconds.append(now() - start)

    for hook in ("setup", "after_update", "after_training"):
        Patches().wrap(watch, hook, timed)
    args, rows = (
        arguments(max_steps=STEPS, per_device_train_batch_size=BATCH),
        random_rows(STEPS * BATCH, LENGTH, LENGTH),
    )
    trainer = build(load_model(lora=True), args, rows, callbacks=[watch], processing_class=tokenizer)
    start = now()
    trainer.train()
    training = now() - start - sum(seconds)
    figures = {
        "checked_steps": [line["step"] for line in trainer.state.log_history if "watch/refusal_rate" in line],
        "watching_seconds": round(sum(seconds), 1),
        "training_seconds": round(training, 1),
        "ratio": round(1 + sum(seconds) / training, 3),
    }
    print(figures)
    record.save(record.RESULTS / "watch_overhead.json", **figures)


main()
