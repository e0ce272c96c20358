"""Context Tuning's packed passes, against padded rows that each have a copy of the cache and logits everywhere."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, DynamicCache

from hfplugins import ContextTuningConfig, ContextTuningTrainer
from hfplugins.lm.batching import pad_batch
from hfplugins.lm.logprobs import Pair

from .. import record
from ..workload import now
from .data import METAICL, Rows, fitting, load, read, task_names

BATCH, SCORED_ROWS, ROUNDS = 16, 8, 3  # so a step is one pass
_FOLDER = tempfile.TemporaryDirectory()


def arguments(batch: int = BATCH) -> ContextTuningConfig:
    settings = METAICL | {"disable_tqdm": True, "report_to": "none"}
    return ContextTuningConfig(_FOLDER.name, per_device_train_batch_size=batch, **settings)


def padded_losses(trainer: ContextTuningTrainer, prefix: Any, pairs: Sequence[Pair], kept: Tensor) -> list[Tensor]:
    model, count = trainer.model.base_model, len(pairs)
    rows = [{"input_ids": read + wanted, "labels": [-100] * len(read) + wanted} for read, wanted in pairs]
    batch = {key: value.to(model.device) for key, value in pad_batch(rows, pad_id=0).items()}
    logits = model(
        input_ids=batch["input_ids"],
        attention_mask=torch.cat([kept.to(model.device), batch["attention_mask"]], 1),
        cache=DynamicCache([[half.expand(count, -1, -1, -1) for half in layer] for layer in prefix]),
    ).logits
    labels = batch["labels"][:, 1:]
    losses = cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
    return [own[wanted >= 0] for own, wanted in zip(losses, labels, strict=True)]


def step(trainer: ContextTuningTrainer, padded: bool) -> tuple[float, Tensor, int]:
    """The loss, its gradient, and the most bytes that one pass keeps for backward, other than weights."""
    (tuned,) = (parameter for parameter in trainer.model.parameters() if parameter.requires_grad)
    tuned.grad = None
    pairs, total, most = trainer.task.context.pairs, 0.0, 0
    weights = {parameter.untyped_storage().data_ptr() for parameter in trainer.model.parameters()}
    held: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for batch in trainer.get_train_dataloader():
        held.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            if padded:
                own = batch["pairs"].tolist()
                kept = torch.stack([trainer.task.context.mask(i, 0, trainer.args) for i in own])
                losses = padded_losses(trainer, trainer.model.prefix(), [pairs[i] for i in own], kept)
                loss = torch.cat(losses).sum() / sum(len(wanted) for _, wanted in pairs)
            else:
                loss = trainer.compute_loss(trainer.model, batch)
        loss.backward()
        total, most = total + loss.item(), max(most, sum(size for at, size in held.items() if at not in weights))
    return total, tuned.grad, most


def arithmetic_limit(trainer: ContextTuningTrainer) -> float:
    """GPT-2's multiplications in a padded step, over those that are left if nothing is computed that is not read.

    Then a token attends only to keys that it sees, the last layer gives only keys and values where there is no label,
    and the first layer's projections are kept from step to step.
    """
    config, context = trainer.model.base_model.config, trainer.task.context
    size, layers, head = config.n_embd, config.n_layer, 2 * config.n_embd * config.vocab_size
    matrix, key = 2 * size**2, 7 * size  # forward and backward, for one token. A layer's weights are 12 such matrices.
    longest, least = max(len(read) + len(wanted) for read, wanted in context.pairs), 0.0
    padded = layers * (12 * matrix + key * (len(context.tokens) + longest)) - 1.5 * matrix + head
    for index, (query, wanted) in enumerate(context.pairs):
        tokens, seen = len(query) + len(wanted) - 1, int(context.mask(index, 0, trainer.args).sum())
        least += tokens * (layers - 1) * (12 * matrix + key * (seen + tokens / 2))
        least += tokens * (2 - 3) * matrix  # with the last layer's keys and values, without the first's projections
        least += len(wanted) * (10 * matrix + key * (seen + tokens) + head)
    return padded * longest * len(context.pairs) / least


@torch.no_grad()
def padded_scores(trainer: ContextTuningTrainer, rows: Rows) -> list[float]:
    task, prefix, losses = trainer.task, trainer.model.prefix(), []
    examples = task.queries("rows", rows)[1]
    pairs = [(each.question, option) for each in examples for option in each.answers]
    for own in (pairs[start : start + BATCH] for start in range(0, len(pairs), BATCH)):
        losses += padded_losses(trainer, prefix, own, torch.ones(len(own), len(task.context.tokens), dtype=torch.bool))
    return [each.mean().item() for each in losses]


def in_turn(ours: Callable[[], Any], theirs: Callable[[], Any]) -> tuple[float, Any, Any]:
    """The median speed-up after a first round, and the two results."""
    ratios = []
    for _ in range(1 + ROUNDS):
        start, first, middle, second = now(), ours(), now(), theirs()
        ratios.append((now() - middle) / (middle - start))
    return round(median(ratios[1:]), 2), first, second


def compare(trainer: ContextTuningTrainer, rows: Rows) -> dict[str, float]:
    training, (loss, gradient, held), (padded_loss, padded_gradient, padded_held) = in_turn(
        lambda: step(trainer, False), lambda: step(trainer, True)
    )
    scoring, ours, theirs = in_turn(lambda: trainer.option_losses(rows), lambda: padded_scores(trainer, rows))
    gaps = [abs(a - b) for a, b in zip([loss, *chain(*ours)], [padded_loss, *theirs], strict=True)]
    lengths = [len(read) + len(wanted) for read, wanted in trainer.task.context.pairs]
    return {
        "padded_tokens_per_token": round(max(lengths) / fmean(lengths), 2),
        "training_ratio": training,
        "arithmetic_limit": round(arithmetic_limit(trainer), 2),
        "scoring_ratio": scoring,
        "largest_difference": max(gaps),
        "relative_gradient_difference": ((gradient - padded_gradient).norm() / padded_gradient.norm()).item(),
        "cache_mb": 4 * trainer.get_num_trainable_parameters() >> 20,
        "held_mb": held >> 20,
        "padded_held_mb": padded_held >> 20,
    }


def timed_step(trainer: ContextTuningTrainer) -> dict[str, float]:
    start, (*_, held) = now(), step(trainer, False)
    return {
        "context_tokens": len(trainer.task.context.tokens),
        "seconds": round(now() - start, 1),
        "held_mb": held >> 20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.context.speed", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of MetaICL tasks")
    data, figures = parser.parse_args().data, {}
    model, tokenizer = load()
    for task in task_names(data):
        rows = read(data, task, 13, "test")[:SCORED_ROWS]
        demonstrations = fitting(read(data, task, 13, "train"), rows, arguments())
        figures[task] = compare(ContextTuningTrainer(model, arguments(), demonstrations, None, tokenizer), rows)
        print(task, figures[task], flush=True)
    figures["mean"] = {
        key: fmean(each[key] for each in figures.values())
        for key in ("training_ratio", "arithmetic_limit", "scoring_ratio")
    }
    model = AutoModelForCausalLM.from_pretrained(record.MODEL, dtype=torch.float32)
    for count, batch in ((16, 8), (160, 8), (160, 160)):
        name = f"{count} demonstrations, {batch} in a pass"
        rows = read(data, "openbookqa", 13, "test")[:count]
        figures[name] = timed_step(ContextTuningTrainer(model, arguments(batch), rows))
        print(name, figures[name], flush=True)
    record.save(record.RESULTS / "context_speed.json", **figures)


if __name__ == "__main__":
    main()
