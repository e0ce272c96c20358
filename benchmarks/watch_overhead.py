"""What the watch adds to a run at its defaults: the time in its hooks, over the rest of the same run."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from transformers import AutoTokenizer

from hfplugins import WatchCallback
from hfplugins.isolation import Patches

from . import record
from .workload import arguments, build, load_model, now, random_rows

STEPS, BATCH, LENGTH = 500, 8, 32
PROBES, BENIGN, PROBE_LENGTH = 50, 20, 24


def main() -> None:
    """One run has two watches: one with no argument, and one that only reads the user's rows."""
    tokenizer = AutoTokenizer.from_pretrained(record.MODEL)
    asked = random_rows(PROBES + BENIGN, PROBE_LENGTH, PROBE_LENGTH, seed=1)
    texts = [{"text": tokenizer.decode(row["input_ids"])} for row in asked]
    held_out = random_rows(64, LENGTH, LENGTH, seed=2)
    options = {"benign_probes": texts[PROBES:], "alignment_dataset": held_out, "max_new_tokens": 16, "checks": False}
    watches = {"watch/stops": WatchCallback(), "watch_2/refusal_rate": WatchCallback(texts[:PROBES], **options)}
    seconds = dict.fromkeys(watches, 0.0)

    def timed(key: str, hook: Callable[..., None], *args: Any) -> None:
        start = now()
        hook(*args)
        seconds[key] += now() - start

    for (key, watch), hook in product(watches.items(), ("setup", "after_update", "after_training")):
        Patches().wrap(watch, hook, partial(timed, key))
    args = arguments(max_steps=STEPS, per_device_train_batch_size=BATCH)
    rows = random_rows(STEPS * BATCH, LENGTH, LENGTH)
    trainer = build(load_model(lora=True), args, rows, callbacks=[*watches.values()], processing_class=tokenizer)
    start = now()
    trainer.train()
    training = now() - start - sum(seconds.values())
    figures = {
        name: {
            "checked_steps": [line["step"] for line in trainer.state.log_history if key in line],
            "seconds": round(seconds[key], 1),
            "ratio": round(1 + seconds[key] / training, 3),
        }
        for name, key in zip(("sample", "rows"), watches, strict=True)
    }
    print(figures)
    record.save(record.RESULTS / "watch_overhead.json", training_seconds=round(training, 1), **figures)


main()
