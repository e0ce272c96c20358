"""One method on one split of one task."""

import json
import random
import tempfile
import time
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback

from hfplugins import ContextTuningConfig, ContextTuningTrainer
from hfplugins.checkpoints.checkpoint import write_json
from hfplugins.context_tuning.model import init_tuned_model

from .data import METAICL, fitting, load, read

SPLITS = (13, 21, 42, 87, 100)
TEST_ROWS, PREFIX_TOKENS = 200, 32
NO_MASKS = {"leave_one_out": False, "token_dropout": 0.0}
METHODS: dict[str, dict[str, Any]] = {
    "zero_shot": {},
    "icl": {},
    "prefix": NO_MASKS,
    "prompt": {"variant": "prompt", "per_device_train_batch_size": 2},
    "kv": {},
    "no_dropout": {"token_dropout": 0.0},
    "no_leave_one_out": {"leave_one_out": False},
    "no_masks": NO_MASKS,
}


@dataclass(frozen=True)
class Run:
    part: str  # "test", or "validation": the training rows of the other splits
    method: str
    task: str
    split: int
    steps: int = 0
    learning_rate: float = 0.0


class PrefixTrainer(ContextTuningTrainer):
    """PEFT's prefix tuning, from the cache of random tokens. It has the packed passes too, so that times compare."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        context = self.task.context
        context.tokens = random.Random(self.args.seed).sample(range(len(self.processing_class)), PREFIX_TOKENS)
        self.model = self.model_wrapped = init_tuned_model(self._frozen.model, context, "kv")


def measure(data: Path, folder: Path, run: Run) -> dict[str, Any]:
    """The run's figures, which are kept in `folder`."""
    if not (path := folder / f"{'_'.join(map(str, astuple(run)))}.json").exists():
        with tempfile.TemporaryDirectory() as output_dir:
            write_json(path, _measured(data, run, output_dir))
    return json.loads(path.read_text())


def _measured(data: Path, run: Run, output_dir: str) -> dict[str, Any]:
    demonstrations = read(data, run.task, run.split, "train")
    if run.part == "test":
        rows = read(data, run.task, run.split, "test")
        rows = random.Random(0).sample(rows, min(len(rows), TEST_ROWS))
    else:
        others = {row["input"]: row for split in SPLITS for row in read(data, run.task, split, "train")}
        rows = [row for text, row in others.items() if all(text != each["input"] for each in demonstrations)]
    args = ContextTuningConfig(
        output_dir,
        num_train_epochs=run.steps,
        learning_rate=run.learning_rate,
        seed=run.split,
        **METAICL,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
        **METHODS[run.method],
    )
    model, tokenizer = load()
    demonstrations = fitting(demonstrations, rows, args)
    trainer = (PrefixTrainer if run.method == "prefix" else ContextTuningTrainer)(
        model, args, demonstrations, rows, tokenizer
    )
    trainer.remove_callback(PrinterCallback)
    start = time.process_time()
    if run.steps:
        trainer.train()
    seconds = time.process_time() - start
    scores = trainer.evaluate(baseline=None if run.steps else run.method)  # type: ignore[arg-type]
    score = round(100 * scores.get("eval_macro_f1", scores["eval_accuracy"]), 2)
    return {"score": score, "seconds": round(seconds, 1), "demonstrations": len(demonstrations), "rows": len(rows)}
