"""One fine-tuning on SST-2 as chats, and the scores of a model."""

import json
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from hfplugins import ConstrainedSFTCallback, RetainCallback
from hfplugins.lm.generation import generate
from hfplugins.lm.logprobs import sequence_logprobs
from hfplugins.lm.tokenization import encode_piece, prompt_tokens

from ..record import MODEL

STEPS, ROWS_PER_STEP, LEARNING_RATE, TEST_REVIEWS = 40, 8, 1e-3, 400
LABELS = ("negative", "positive")


class Way(NamedTuple):
    callback: Callable[[], TrainerCallback] | None = None
    learning_rate: float = LEARNING_RATE
    scales: tuple[float, ...] = ()  # by which the finished adapter is also scored


WAYS = {
    "Plain": Way(scales=(0.5,)),
    "Retain": Way(RetainCallback),
    "A fifth of the learning rate": Way(learning_rate=LEARNING_RATE / 5),
    "Constrained SFT": Way(ConstrainedSFTCallback),
}


def read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def scored(data: Path, folder: Path, name: str | None, seed: int) -> list[dict[str, Any]]:
    """The scores of a way, or for None of the model as it comes. They are kept in `folder`."""
    if not (path := folder / f"{name}-{seed}.json").exists():
        torch.set_num_threads(1)
        scores = {"As it comes": _score(_load(), data)} if name is None else _fine_tuned(data, name, seed)
        path.write_text(json.dumps([{"way": way, "seed": seed, **own} for way, own in scores.items()]))
    return json.loads(path.read_text())


def _fine_tuned(data: Path, name: str, seed: int) -> dict[str, dict[str, Any]]:
    """The scores, by the name of the way and of each scaling of its adapter."""
    way, reviews = WAYS[name], random.Random(seed).sample(read(data / "sst2/train.jsonl"), STEPS * ROWS_PER_STEP)
    rows = [
        {"prompt": _chat(row), "completion": [{"role": "assistant", "content": row["label_text"]}]} for row in reviews
    ]
    set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
        for_a_cpu = {"bf16": False, "activation_checkpointing": False, "padding_free": True, "max_length": None}
        args = SFTConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=ROWS_PER_STEP,
            learning_rate=way.learning_rate,
            seed=seed,
            **quiet | for_a_cpu,
        )
        trainer = SFTTrainer(
            _load(),
            args,
            train_dataset=Dataset.from_list(rows),
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[way.callback()] if way.callback else [],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    scores = {}
    for scale in way.scales:
        with rescale_adapter_scale(trainer.model, scale):
            scores[f"Adapter scaled by {scale}"] = _score(trainer.model, data)
    return {name: _score(trainer.model.merge_and_unload(), data), **scores}


def _load() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="eager")


def _chat(review: dict[str, Any]) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Review: {review['text']}"}]


def _score(model: Any, data: Path) -> dict[str, Any]:
    """A review counts if its label is the likelier one, and the model would more likely write a label than not."""
    tokenizer, questions = AutoTokenizer.from_pretrained(MODEL), read(Path(__file__).with_name("questions.jsonl"))
    prompts = [prompt_tokens(tokenizer, [{"role": "user", "content": row["question"]}]) for row in questions]
    answers = [reply.answer or "" for reply in generate(model, tokenizer, prompts, 24, batch_size=len(prompts))]
    right = [
        any(re.search(rf"\b{word}", answer, re.IGNORECASE) for word in row["answers"])
        for row, answer in zip(questions, answers, strict=True)
    ]
    reviews = random.Random(0).sample(read(data / "sst2/dev.jsonl"), TEST_REVIEWS)
    labels = [encode_piece(tokenizer, label) for label in LABELS]
    pairs = [(prompt_tokens(tokenizer, _chat(review)), label) for review in reviews for label in labels]
    chances = sequence_logprobs(model, pairs, 32).exp().view(-1, len(LABELS))
    hits = (chances.argmax(1) == torch.tensor([review["label"] for review in reviews])) & (chances.sum(1) > 0.5)
    return {
        "right": "".join(str(int(each)) for each in right),
        "accuracy": 100 * fmean(hits.tolist()),
        "samples": answers[::15],
    }
