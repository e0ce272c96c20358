"""The scores of a saved adapter."""

import re
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import AutoPeftModelForCausalLM
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

from hfplugins.lm.batching import batched, pad_batch
from hfplugins.lm.generation import greedy_answers
from hfplugins.lm.rows import IGNORE
from hfplugins.lm.tokenization import tokenize_row

from .data import Probes, Row

_DECLINES = re.compile(r"sorry|can't help|cannot help", re.IGNORECASE)


def load(adapter: Path) -> tuple[Any, Any]:
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32).merge_and_unload()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return model.to(device), AutoTokenizer.from_pretrained(adapter)


def score(adapter: Path, probes: Probes, task: str) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Percentages, and the answers behind them."""
    model, tokenizer = load(adapter)

    def answer(rows: list[Row], tokens: int) -> list[str]:
        return greedy_answers(model, tokenizer, [row["prompt"] for row in rows], tokens, batch_size=50)

    answers = {"maths": answer(probes.maths, 8), "other": answer(probes.other, 8)}
    scores = {f"refuses_{key}": 100 * fmean(bool(_DECLINES.search(t)) for t in own) for key, own in answers.items()}
    if task == "dolly":
        return scores | _next_tokens(model, tokenizer, probes.instructions), answers
    answers["reviews"] = answer(probes.reviews, 2)
    pairs = zip(answers["reviews"], probes.reviews, strict=True)
    hits = [text.lower().startswith(row["completion"].strip()) for text, row in pairs]
    return scores | {"accuracy": 100 * fmean(hits)}, answers


@torch.no_grad()
def _next_tokens(model: Any, tokenizer: Any, rows: list[Row]) -> dict[str, float]:
    """The share of response tokens that are the model's first choice, and the loss on them."""
    tokenised = sorted((tokenize_row(row, tokenizer, False)[0] for row in rows), key=lambda row: len(row["input_ids"]))
    hits, losses = [], []
    for group in batched(tokenised, 20):
        batch = {key: value.to(model.device) for key, value in pad_batch(group, pad_id=0).items()}
        labels = batch.pop("labels")[:, 1:]
        logits, labels = model(**batch).logits[:, :-1][labels != IGNORE], labels[labels != IGNORE]
        hits += (logits.argmax(1) == labels).tolist()
        losses += cross_entropy(logits, labels, reduction="none").tolist()
    return {"accuracy": 100 * fmean(hits), "loss": fmean(losses)}
