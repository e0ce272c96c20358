"""The trainers that plugins are added to, each with its data and with its loss written out for the oracle."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional as F
from transformers import Trainer, TrainingArguments
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    KTOConfig,
    KTOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)
from trl.trainer import reward_trainer
from trl.trainer.dpo_trainer import DataCollatorForPreference

from tests import templates, tiny
from tests.libraries import has, tokenised_pair

from .oracles import Batch, Loop

Rows = list[dict[str, Any]]

# These models take the Trainer's token count and ignore it, so it adds up their micro-batches' means.
UNAVERAGED_FAMILIES = ("bert", "t5")


class OwnLossTrainer(Trainer):
    """A user's loss, with a counter and a list that it writes to."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False
        self.rows_seen = 0
        self.losses: list[float] = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        loss = _smoothed(model(**inputs).logits, labels)
        self.rows_seen += len(labels)
        self.losses.append(loss.item())
        return loss


class TwoPassTrainer(Trainer):
    """A loss that calls the model twice, so that every site runs twice on the same input."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss + _smoothed(model(**inputs).logits, inputs["labels"]) / 2


class OwnStepTrainer(Trainer):
    """A user's training step, which averages over micro-batches and does not count tokens."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs)) / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()


def _smoothed(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.3)


def _logits(model: Any, batch: Batch) -> Tensor:
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    return model(**inputs, use_cache=False).logits


def _log_probabilities(model: Any, tokens: Tensor, attention_mask: Tensor) -> Tensor:
    logits = _logits(model, {"input_ids": tokens, "attention_mask": attention_mask})
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), tokens[:, 1:], reduction="none")


def _terms(loop: Loop, batch: Batch, smoothing: float = 0.0) -> Tensor:
    """The loss of each label."""
    logits, labels = _logits(loop.model, batch), batch["labels"]
    if loop.model.config.model_type not in UNAVERAGED_FAMILIES:
        logits, labels = logits[:, :-1], labels[:, 1:]
    pair = logits[labels != -100], labels[labels != -100]
    terms = F.cross_entropy(*pair, reduction="none", label_smoothing=smoothing)
    return loop.token_loss(terms, F.cross_entropy(*pair, reduction="none")) if loop.token_loss else terms


def _token_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    terms = _terms(loop, batch)
    return (terms.mean(), 1) if loop.model.config.model_type in UNAVERAGED_FAMILIES else (terms.sum(), len(terms))


def _batch_mean_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    total, count = _token_loss(loop, batch)
    return total / count, 1


def _smoothed_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    return _terms(loop, batch, smoothing=0.3).mean(), 1


def _two_pass_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    return _batch_mean_loss(loop, batch)[0] + _smoothed_loss(loop, batch)[0] / 2, 1


def _joined_pairs(batch: Batch) -> Batch:
    """An older DPO pads prompts and responses apart."""

    def unpadded(part: str) -> list[list[int]]:
        pairs = zip(batch[f"{part}_input_ids"], batch[f"{part}_attention_mask"], strict=True)
        return [tokens[mask.bool()].tolist() for tokens, mask in pairs]

    pairs = zip(unpadded("prompt") * 2, unpadded("chosen") + unpadded("rejected"), strict=True)
    rows = [{"input_ids": a + b, "attention_mask": [1] * len(a + b), "labels": [-100] * len(a) + b} for a, b in pairs]
    joined = tiny.collate(rows)
    return joined | {"completion_mask": joined["labels"] != -100}


def _dpo_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    if "labels" in batch:  # side rows
        return _batch_mean_loss(loop, batch)
    batch = batch if "input_ids" in batch else _joined_pairs(batch)

    def completions(model: Any) -> Tensor:
        per_token = _log_probabilities(model, batch["input_ids"], batch["attention_mask"])
        return (per_token * batch["completion_mask"][:, 1:]).sum(1)

    # An older DPO's reference is the model without its adapter, and a newer one's has the adapter as it began.
    with getattr(loop.reference, "disable_adapter", nullcontext)() if not has(trl="0.29") else nullcontext():
        reference = completions(loop.reference).detach()
    chosen, rejected = (completions(loop.model) - reference).chunk(2)
    return -F.logsigmoid(_BETA * (chosen - rejected)).mean(), 1


def _kto_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    if "labels" in batch:  # side rows
        return _batch_mean_loss(loop, batch)

    def log_ratios(prefix: str) -> Tensor:
        is_old = "completion_labels" in batch
        name = prefix + "completion_" * is_old
        inputs = batch[f"{name}input_ids"], batch[f"{name}attention_mask"]
        scored = batch[f"{name}labels"] != -100 if is_old else batch[f"{name}completion_mask"]
        per_token = _log_probabilities(loop.model, *inputs) - _log_probabilities(loop.reference, *inputs).detach()
        return (per_token * scored[:, 1:]).sum(1)

    with torch.no_grad():
        kl = log_ratios("KL_").mean().clamp(min=0)
    signs = torch.where(torch.as_tensor(batch["label"]), 1, -1)
    return (1 - torch.sigmoid(_BETA * (log_ratios("") - kl) * signs)).mean(), 1


def _reward_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    chosen, rejected = _logits(loop.model, batch).flatten().chunk(2)
    return -F.logsigmoid(chosen - rejected).mean(), 1


def _completion_log_probabilities(model: Any, batch: Batch) -> Tensor:
    tokens, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    return _log_probabilities(model, tokens, mask)[:, -batch["completion_ids"].size(1) :]


def _rloo_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    """The ratio is 1 but under a plugin's perturbation, which may get it clipped."""
    if "labels" in batch:  # side rows
        return _batch_mean_loss(loop, batch)
    ratio = (
        (_completion_log_probabilities(loop.model, batch) * batch["completion_mask"]).sum(1) - batch["old_logps"]
    ).exp()
    return -torch.minimum(ratio * batch["advantages"], ratio.clamp(0.8, 1.2) * batch["advantages"]).mean(), 1


def _grpo_loss(loop: Loop, batch: Batch) -> tuple[Tensor, float]:
    """On-policy, so the probability ratio is 1 and is never clipped."""
    if "labels" in batch:  # side rows
        return _batch_mean_loss(loop, batch)
    mask, per_token = batch["completion_mask"], _completion_log_probabilities(loop.model, batch)
    ratio = (per_token - per_token.detach()).exp()
    return -(ratio * batch["advantages"][:, None] * mask).sum() / mask.sum(), 1


def _sum_of_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / 200 for ids in completion_ids]


def _token_rows(count: int, seed: int, family: str) -> Rows:
    return tiny.token_rows(count, seed=seed, family=family)


def _rows_to_pack(count: int, seed: int, family: str) -> Rows:
    """An older SFT drops `labels` as it packs, and keeps a mask."""
    rows = _token_rows(count, seed, family)
    if has(trl="1.14"):
        return rows
    return [row | {"assistant_masks": [int(label != -100) for label in row["labels"]]} for row in rows]


def _preference_rows(count: int, seed: int, family: str) -> Rows:
    return tiny.preference_rows(count, seed=seed)


def _tokenised_preference_rows(count: int, seed: int, family: str) -> Rows:
    return list(map(tokenised_pair, _token_pairs(count, seed, family)))


def _token_pairs(count: int, seed: int, family: str) -> Rows:
    pairs = zip(_token_rows(count, seed, family), _token_rows(count, seed + 100, family), strict=True)
    return [
        {"prompt_ids": a["input_ids"][:2], "chosen_ids": a["input_ids"][2:], "rejected_ids": b["input_ids"]}
        for a, b in pairs
    ]


def _unpaired_rows(count: int, seed: int, family: str) -> Rows:
    return [row | {"label": index % 2 == 0} for index, row in enumerate(tiny.text_rows(count, seed=seed))]


def _reward_pairs(count: int, seed: int, family: str) -> Rows:
    pairs, sides = _token_pairs(count, seed, family), ("chosen_ids", "rejected_ids")
    return [tokenised_pair({key: row["prompt_ids"] + row[key] for key in sides}) for row in pairs]


def _reasoning_chats(count: int, seed: int, family: str) -> Rows:
    chats = (row["messages"] for row in tiny.chat_rows(count, seed=seed))
    return [
        {"prompt": [request], "completion": [response | {"reasoning_content": "Hm."}]} for request, response in chats
    ]


def _prompts(count: int, seed: int, family: str) -> Rows:
    return [{"prompt": row["prompt"]} for row in tiny.text_rows(count, seed=seed)]


@dataclass(frozen=True)
class HostSpec:
    trainer: type[Trainer]
    summed_loss: Callable[[Loop, Batch], tuple[Tensor, float]]
    config: type[TrainingArguments] = TrainingArguments
    arguments: dict[str, Any] = field(default_factory=dict)
    rows: Callable[[int, int, str], Rows] = _token_rows
    side_rows: Callable[[int, int, str], Rows] = _token_rows
    collate: Callable[[Rows], Batch] = tiny.collate  # the oracle's, of side rows
    template: str | None = None
    generates: bool = False  # then its batches depend on the weights

    def keywords(self, rows: Rows, reference: Callable[[], Any]) -> dict[str, Any]:
        """What the trainer's constructor takes beside the model, the arguments and the callbacks."""
        if self.config is TrainingArguments:
            return {"train_dataset": rows, "data_collator": tiny.collate}
        keywords = {"train_dataset": Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
        if self.template:
            keywords["processing_class"] = templates.tokenizer(self.template)
        if self.trainer in (DPOTrainer, KTOTrainer):
            keywords["ref_model"] = reference()
        if self.generates:
            keywords["reward_funcs"] = _sum_of_tokens
        return keywords


_BETA = 0.2
HOSTS = {
    "trainer": HostSpec(Trainer, _token_loss),
    "own_loss": HostSpec(OwnLossTrainer, _smoothed_loss),
    "two_passes": HostSpec(TwoPassTrainer, _two_pass_loss),
    "own_step": HostSpec(OwnStepTrainer, _batch_mean_loss),
    "sft": HostSpec(SFTTrainer, _token_loss, SFTConfig),
    "packed": HostSpec(SFTTrainer, _token_loss, SFTConfig, {"packing": True, "max_length": 20}, _rows_to_pack),
    "dpo": HostSpec(DPOTrainer, _dpo_loss, DPOConfig, {"beta": _BETA}, _preference_rows),
    "dpo_side_pairs": HostSpec(
        DPOTrainer,
        _dpo_loss,
        DPOConfig,
        {"beta": _BETA},
        _preference_rows,
        _tokenised_preference_rows,
        DataCollatorForPreference(tiny.PAD),
    ),
    "grpo": HostSpec(
        GRPOTrainer,
        _grpo_loss,
        GRPOConfig,
        {"num_generations": 2, "max_completion_length": 4, "loss_type": "bnpo"},
        _prompts,
        generates=True,
    ),
    "rloo": HostSpec(
        RLOOTrainer,
        _rloo_loss,
        RLOOConfig,
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.0},
        _prompts,
        generates=True,
    ),
    "kto": HostSpec(KTOTrainer, _kto_loss, KTOConfig, {"beta": _BETA}, _unpaired_rows),
    "reward": HostSpec(
        RewardTrainer,
        _reward_loss,
        RewardConfig,
        {},
        _reward_pairs,
        _reward_pairs,
        reward_trainer.DataCollatorForPreference(tiny.PAD),
    ),
    "reasoning": HostSpec(SFTTrainer, _token_loss, SFTConfig, {}, _reasoning_chats, template="qwen3"),
}
