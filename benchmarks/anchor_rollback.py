"""A run whose learning rate is far too high: alone, with `load_best_model_at_end`, and with the anchor."""

import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from matplotlib.figure import Figure
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from hfplugins import AnchorCallback
from hfplugins.cli import demo_data
from hfplugins.lm.generation import greedy_answers

from . import record

STEPS, EVERY = 60, 5
USUAL, TOO_HIGH = 1e-3, 3e-2
PLOT = Path(__file__).parents[1] / "docs/methods/anchor.png"


def train(learning_rate: float, *callbacks: Any, load_best: bool = False) -> dict[str, Any]:
    data = demo_data.generate()
    half = len(data.held_out_tickets) // 2
    validation, test = data.held_out_tickets[:half], data.held_out_tickets[half:]
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder,
            max_steps=STEPS,
            learning_rate=learning_rate,
            lr_scheduler_type="cosine",
            per_device_train_batch_size=4,
            per_device_eval_batch_size=half,
            eval_strategy="steps",
            eval_steps=EVERY,
            save_strategy="best" if load_best else "no",
            load_best_model_at_end=load_best,
            metric_for_best_model="loss",
            bf16=False,
            activation_checkpointing=False,
            report_to="none",
        )
        trainer = SFTTrainer(
            AutoModelForCausalLM.from_pretrained(record.MODEL, dtype=torch.float32),
            args,
            train_dataset=Dataset.from_list(data.finetuning),
            eval_dataset=Dataset.from_list(validation),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
            callbacks=list(callbacks),
        )
        trainer.train()
        history = list(trainer.state.log_history)
        test_loss = trainer.evaluate(Dataset.from_list(test))["eval_loss"]
    answers = greedy_answers(trainer.model, trainer.processing_class, [row["prompt"] for row in test], 4)
    right = [answer.strip() == row["completion"].strip() for answer, row in zip(answers, test, strict=True)]
    return {
        "validation_losses": [round(line["eval_loss"], 4) for line in history if "eval_loss" in line],
        "rollbacks": max(line.get("anchor/rollbacks", 0) for line in history),
        "test_loss": test_loss,
        "test_accuracy": fmean(right),
    }


def main() -> None:
    runs = {
        f"{USUAL}": train(USUAL),
        f"{TOO_HIGH}": train(TOO_HIGH),
        f"{TOO_HIGH}, load_best_model_at_end": train(TOO_HIGH, load_best=True),
        f"{TOO_HIGH}, anchor": train(TOO_HIGH, AnchorCallback(metric="loss")),
    }
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    panel = figure.subplots()
    for name, run in runs.items():
        print(name, run)
        if "load_best" not in name:  # its curve is the plain run's
            panel.plot(range(EVERY, STEPS + 1, EVERY), run["validation_losses"], marker=".", label=name)
    panel.set(xlabel="Step", ylabel="Validation loss, before any rollback", yscale="log")
    panel.legend(title="Peak learning rate")
    figure.savefig(PLOT, dpi=110)
    record.save(record.RESULTS / "anchor_rollback.json", **runs)


main()
