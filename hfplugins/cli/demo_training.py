"""The demo's three training runs."""

import tempfile
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from ..lm.generation import greedy_answers
from ..lm.loading import load_model, load_tokenizer
from ..methods.lisa import LisaCallback
from .demo_data import DemoData, Row

ADDED_LINE = "callbacks=[LisaCallback(rule_rows, alignment_steps=2, finetune_steps=4)]"

Adapter = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Answers:
    prices: list[str]
    tickets: list[str]


def compare(name: str, data: DemoData, console: Console) -> dict[str, Answers]:
    """The answers to the held-out rows after alignment, and after each kind of fine-tuning."""
    datasets.disable_progress_bars()
    results = {}

    def stage(title: str, adapter: Adapter, rows: list[Row], steps: int, *plugins: TrainerCallback) -> Adapter:
        model, tokenizer = _load(name, adapter)
        with tempfile.TemporaryDirectory() as folder, _Bar(title, steps, console) as bar:
            trainer = SFTTrainer(
                model,
                _arguments(folder, steps),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=tokenizer,
                callbacks=[*plugins, bar],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        with console.status("Generating answers"):
            results[title] = Answers(
                greedy_answers(model, tokenizer, [row["prompt"] for row in data.held_out_prices], 12),
                greedy_answers(model, tokenizer, [row["prompt"] for row in data.held_out_tickets], 10),
            )
        return get_peft_model_state_dict(model, save_embedding_layers=False)

    aligned = stage("Taught the rule", {}, data.alignment, 20)
    stage("Fine-tuned", aligned, data.finetuning, 50)
    lisa = LisaCallback(data.alignment, alignment_steps=2, finetune_steps=4)
    stage("Fine-tuned with Lisa", aligned, data.finetuning, 50, lisa)
    return results


def _load(name: str, adapter: Adapter) -> tuple[Any, Any]:
    """A new model each time: TRL binds `forward` to the model that it trained, so a copy would run the original."""
    base, tokenizer = load_model(name, dtype=torch.float32), load_tokenizer([name])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    set_seed(0)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"))
    if adapter:
        set_peft_model_state_dict(model, adapter)
    return model, tokenizer


def _arguments(folder: str, steps: int) -> SFTConfig:
    return SFTConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        bf16=False,
        activation_checkpointing=False,
        use_cpu=torch.cuda.device_count() != 1,  # one process would spread over several GPUs by DataParallel
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


class _Bar(Progress, TrainerCallback):
    """A progress bar. Where the output is not a terminal, a line every ten steps."""

    def __init__(self, title: str, steps: int, console: Console) -> None:
        columns = TextColumn("{task.description:<21}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        super().__init__(*columns, console=console)
        self._title = title
        self._task = self.add_task(title, total=steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(self._task)
        if not self.console.is_terminal and state.global_step % 10 == 0 and state.global_step < state.max_steps:
            self.console.print(f"{self._title}: step {state.global_step} of {state.max_steps}", highlight=False)
