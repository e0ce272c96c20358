"""The demo's two training runs."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
from peft import LoraConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from ..compat import CHECKPOINTING
from ..errors import UsageError
from ..lm.loading import load_config, load_model, load_tokenizer
from ..methods.retain import RetainCallback
from .demo_data import training_rows

ADDED_LINE = "callbacks=[RetainCallback()]"
_STEPS, _ROWS_PER_STEP = 32, 4


def train(name: str, folder: Path, console: Console) -> dict[str, Path]:
    """The adapters of a plain run and of one with Retain, by their titles."""
    datasets.disable_progress_bars()
    load_config(name)
    if not (tokenizer := load_tokenizer([name])).chat_template:
        raise UsageError(f"The demo needs a chat model, and `{name}` has no chat template.")
    runs = {"Fine-tuned": folder / "plain", "With Retain": folder / "retain"}
    for (title, saved), callbacks in zip(runs.items(), ([], [RetainCallback()]), strict=True):
        set_seed(0)
        with tempfile.TemporaryDirectory() as scratch, _Bar(title, _STEPS, console) as bar:
            trainer = SFTTrainer(
                load_model(name, dtype=torch.float32),
                _arguments(scratch),
                train_dataset=datasets.Dataset.from_list(training_rows()),
                processing_class=tokenizer,
                peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
                callbacks=[*callbacks, bar],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        trainer.model.save_pretrained(saved)
    return runs


def _arguments(folder: str) -> SFTConfig:
    return SFTConfig(
        folder,
        max_steps=_STEPS,
        per_device_train_batch_size=_ROWS_PER_STEP,
        learning_rate=1e-3,
        bf16=False,
        use_cpu=torch.cuda.device_count() != 1,  # one process would spread over several GPUs by DataParallel
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{CHECKPOINTING: False},
    )


class _Bar(Progress, TrainerCallback):
    """A progress bar. Where the output is not a terminal, a line every ten steps."""

    def __init__(self, title: str, steps: int, console: Console) -> None:
        columns = TextColumn("{task.description:<12}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        super().__init__(*columns, console=console)
        self._title = title
        self._task = self.add_task(title, total=steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(self._task)
        if not self.console.is_terminal and state.global_step % 10 == 0 and state.global_step < state.max_steps:
            self.console.print(f"{self._title}: step {state.global_step} of {state.max_steps}", highlight=False)
