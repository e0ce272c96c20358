"""Runs that diverge and runs that do not: alone, with `load_best_model_at_end`, and with the anchor.

Each finished run is kept in `--work`, so the benchmark resumes if interrupted.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from hfplugins import AnchorCallback
from hfplugins.cli import demo_data
from hfplugins.lm.generation import greedy_answers

from . import record

STEPS, EVERY, BATCH = 60, 5, 4
CORRUPT_STEPS = range(10, 30)
TUNING_SEED, SEEDS = 0, (1, 2)
BACKOFFS = (0.5, 0.25, 0.1)
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "too_high": ("0.03 from the first step", {"learning_rate": 3e-2}),
    "warm_up": ("Warm-up to 0.03", {"learning_rate": 3e-2, "warmup_steps": 30}),
    "corrupt": ("0.001, corrupt rows", {"learning_rate": 1e-3}),
    "healthy": ("0.001", {"learning_rate": 1e-3}),
}
PLOT = Path(__file__).parents[1] / "docs/methods/anchor.png"

Rows = list[dict[str, str]]


def splits() -> tuple[Rows, Rows, Rows]:
    """Training, validation and test rows, each about other goods."""
    rows = [
        {"prompt": f"{row['prompt'][0]['content']} Team:", "completion": f" {row['completion'][0]['content']}"}
        for row in demo_data.training_rows()
    ]
    return rows[:126], rows[126:144], rows[144:]


def in_order(rows: Rows, case: str, seed: int) -> Rows:
    """The rows of every step. A corrupt one has a random word of the tickets as its answer."""
    draw, words = random.Random(seed), [word for row in rows for word in row["prompt"].split()]
    drawn = [row for _ in range(2) for row in draw.sample(rows, len(rows))][: STEPS * BATCH]
    spoilt = CORRUPT_STEPS if case == "corrupt" else ()
    return [
        row | {"completion": f" {draw.choice(words)}"} if i // BATCH in spoilt else row for i, row in enumerate(drawn)
    ]


class LastWeights(TrainerCallback):
    """What the run would end on without `load_best_model_at_end`."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == STEPS:
            self.weights = {name: w.clone() for name, w in get_peft_model_state_dict(kwargs["model"]).items()}


def train(case: str, seed: int, anchor: AnchorCallback | None, scored: Rows) -> dict[str, Any]:
    training, validation, _ = splits()
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder,
            max_steps=STEPS,
            lr_scheduler_type="cosine",
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=len(validation),
            train_sampling_strategy="sequential",
            eval_strategy="steps",
            eval_steps=EVERY,
            save_strategy="no" if anchor else "best",
            save_only_model=True,
            load_best_model_at_end=not anchor,
            metric_for_best_model="loss",
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
            disable_tqdm=True,
            seed=seed,
            **CASES[case][1],
        )
        last = LastWeights()
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(record.MODEL, dtype=torch.float32),
            args,
            train_dataset=Dataset.from_list(in_order(training, case, seed)),
            eval_dataset=Dataset.from_list(validation),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
            callbacks=[anchor or last],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        history = list(trainer.state.log_history)
        keys = ["eval_loss", *(f"anchor/{key}" for key in ("anchor_score", "rollbacks", "lr_scale") if anchor)]
        result: dict[str, Any] = {key: [round(line[key], 5) for line in history if key in line] for key in keys}
        result["final"] = score(trainer, scored)
        if not anchor:
            result["best"] = result["final"]
            set_peft_model_state_dict(trainer.model, last.weights)
            result["final"] = score(trainer, scored)
    return result


def score(trainer: SFTTrainer, rows: Rows) -> dict[str, float]:
    loss = trainer.evaluate(Dataset.from_list(rows))["eval_loss"]
    answers = greedy_answers(trainer.model, trainer.processing_class, [row["prompt"] for row in rows], 2)
    right = [answer.strip() == row["completion"].strip() for answer, row in zip(answers, rows, strict=True)]
    return {"loss": round(loss, 5), "accuracy": round(fmean(right), 4)}


def kept(work: Path, case: str, seed: int, backoff: float | None) -> dict[str, Any]:
    """One run, without the anchor if `backoff` is None. Those that choose `backoff` never see the test rows."""
    path = work / f"{case}-{seed}-{backoff}.json"
    if not path.exists():
        _, validation, test = splits()
        anchor = None if backoff is None else AnchorCallback(metric="loss", backoff=backoff)
        result = train(case, seed, anchor, validation if seed == TUNING_SEED else test)
        work.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".tmp").write_text(json.dumps(result))
        path.with_suffix(".tmp").replace(path)
    return json.loads(path.read_text())


def plot(runs: dict[str, dict[str, list[dict[str, Any]]]]) -> None:
    figure = Figure(figsize=(10, 2.9), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True)
    for panel, (case, ways) in zip(panels, runs.items(), strict=True):
        for way, (first, *_) in ways.items():
            panel.plot(range(EVERY, STEPS + 1, EVERY), first["eval_loss"], marker=".", label=way)
        panel.set(title=CASES[case][0], xlabel="Step", yscale="log")
    panels[0].set(ylabel="Validation loss, before any rollback")
    panels[-1].legend()
    figure.savefig(PLOT, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.anchor_rollback", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/anchor_rollback"), help="empty it to measure again")
    work = parser.parse_args().work
    tuning = {b: {case: kept(work, case, TUNING_SEED, b) for case in CASES if case != "healthy"} for b in BACKOFFS}
    chosen = min(tuning, key=lambda backoff: fmean(run["final"]["loss"] for run in tuning[backoff].values()))
    ways = {"plain": None, "anchor, backoff=1": 1.0, "anchor": chosen}
    runs = {
        case: {way: [kept(work, case, seed, backoff) for seed in SEEDS] for way, backoff in ways.items()}
        for case in CASES
    }
    plot(runs)
    record.save(record.RESULTS / "anchor_rollback.json", backoff=chosen, seeds=SEEDS, tuning=tuning, runs=runs)
    print(f"backoff={chosen}")
    for case, own in runs.items():
        rows = {way: [run["final"] for run in each] for way, each in own.items()}
        for way, scores in (rows | {"load_best_model_at_end": [run["best"] for run in own["plain"]]}).items():
            print(f"{case}, {way}:", ", ".join(f"{each['loss']:.4f} ({each['accuracy']:.0%})" for each in scores))


if __name__ == "__main__":
    main()
