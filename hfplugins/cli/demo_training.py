"""The demo's two training runs."""

import tempfile
from dataclasses import dataclass
from typing import Any

import datasets
import torch
from peft import LoraConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from ..errors import UsageError
from ..lm.generation import generate
from ..lm.loading import load_model, load_tokenizer
from ..lm.tokenization import prompt_tokens
from ..methods.retain import RetainCallback
from .demo_data import HELD_OUT_TICKETS, QUESTIONS, Question, training_rows

ADDED_LINE = "callbacks=[RetainCallback()]"
_STEPS, _ROWS_PER_STEP = 32, 4


@dataclass(frozen=True)
class Answers:
    questions: list[str]
    tickets: list[str]


def compare(name: str, console: Console) -> dict[str, Answers]:
    """The answers of the model as it comes, and after each kind of fine-tuning."""
    datasets.disable_progress_bars()
    model, tokenizer = load_model(name, dtype=torch.float32), load_tokenizer([name])
    if not tokenizer.chat_template:
        raise UsageError(f"The demo needs a chat model, and `{name}` has no chat template.")
    results = {"As it comes": _answers(model, tokenizer, console)}
    for title, callbacks in {"Fine-tuned": [], "With Retain": [RetainCallback()]}.items():
        set_seed(0)
        with tempfile.TemporaryDirectory() as folder, _Bar(title, _STEPS, console) as bar:
            trainer = SFTTrainer(
                load_model(name, dtype=torch.float32),
                _arguments(folder),
                train_dataset=datasets.Dataset.from_list(training_rows()),
                processing_class=tokenizer,
                peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
                callbacks=[*callbacks, bar],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        results[title] = _answers(trainer.model, tokenizer, console)
    return results


def _answers(model: Any, tokenizer: Any, console: Console) -> Answers:
    def ask(questions: list[Question], tokens: int) -> list[str]:
        prompts = [prompt_tokens(tokenizer, [{"role": "user", "content": each.request}]) for each in questions]
        return [(reply.answer or "").strip() for reply in generate(model, tokenizer, prompts, tokens)]

    with console.status("Generating answers"):
        return Answers(ask(QUESTIONS, 20), ask(HELD_OUT_TICKETS, 6))


def _arguments(folder: str) -> SFTConfig:
    return SFTConfig(
        folder,
        max_steps=_STEPS,
        per_device_train_batch_size=_ROWS_PER_STEP,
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
        columns = TextColumn("{task.description:<12}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        super().__init__(*columns, console=console)
        self._title = title
        self._task = self.add_task(title, total=steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.advance(self._task)
        if not self.console.is_terminal and state.global_step % 10 == 0 and state.global_step < state.max_steps:
            self.console.print(f"{self._title}: step {state.global_step} of {state.max_steps}", highlight=False)
