"""Llamas with random weights, a tokenizer of their size, and `SFTTrainer` on random chats. Nothing is downloaded."""

import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, PrinterCallback
from trl import SFTConfig, SFTTrainer

import hfplugins

BATCH = 4
_SPECIAL = ["<pad>", "<bos>", "<eos>", "<user>", "<assistant>"]
_PAD, _BOS, _EOS, _USER, _ASSISTANT = range(len(_SPECIAL))
_TEMPLATE = (
    "{% for message in messages %}{{ '<assistant>' if message.role == 'assistant' else '<user>' }}"
    "{{ message.content }}<eos>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


class Shape(NamedTuple):
    """Full fine-tuning holds fp32 weights, as TRL loads them. LoRA is on all projections of bf16 weights."""

    layers: int
    width: int
    mlp_width: int
    lora: bool
    vocabulary: int = 128_256
    length: int = 1024
    rank: int = 16

    def shrunk(self, factor: int) -> "Shape":
        """Every matrix product keeps its share of a step's arithmetic."""
        sizes = ("width", "mlp_width", "vocabulary", "length", "rank")
        return self._replace(**{name: getattr(self, name) // factor for name in sizes})


SHAPES = {
    "1b": Shape(16, 2048, 8192, lora=False),
    "8b-lora": Shape(32, 4096, 14_336, lora=True),
    "tiny": Shape(2, 64, 64, lora=False, vocabulary=300, length=32),
    "tiny-lora": Shape(2, 64, 64, lora=True, vocabulary=300, length=32),
}


@cache
def tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """A token for each word. Real words are all unknown to it, and so still have their number."""
    words = [*_SPECIAL, *(f"w{index}" for index in range(len(_SPECIAL), vocabulary))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[-1]))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(_SPECIAL)
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **names)


def chats(shape: Shape, count: int, seed: int) -> list[dict[str, list[int]]]:
    """An eighth of each is its request. Every token is labelled."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        tokens = rng.choices(range(len(_SPECIAL), shape.vocabulary), k=shape.length)
        turn = shape.length // 8
        tokens[0], tokens[turn], tokens[turn + 1], tokens[-1] = _USER, _EOS, _ASSISTANT, _EOS
        rows.append({"input_ids": tokens, "labels": tokens})
    return rows


def plugins(shape: Shape) -> dict[str, Callable[[], Any] | None]:
    side = chats(shape, 2 * BATCH, seed=1)
    return {
        "plain": None,
        "lisa": lambda: hfplugins.LisaCallback(side, alignment_steps=2, finetune_steps=8, proximal_warmup=0),
        "ewc": lambda: hfplugins.EWCCallback(side, strength=1.0),
        "retain": hfplugins.RetainCallback,
        "constrained_sft": hfplugins.ConstrainedSFTCallback,
        "plain 2": None,
        "vaccine": hfplugins.VaccineCallback,
        "booster": lambda: hfplugins.BoosterCallback(side),
        "watch": lambda: hfplugins.WatchCallback(every=1000),  # which checks in its set-up and at the end
        "plain 3": None,
    }


def build_model(shape: Shape, device: torch.device) -> Any:
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=not shape.lora,
        pad_token_id=_PAD,
        bos_token_id=_BOS,
        eos_token_id=_EOS,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if shape.lora else torch.float32)
        adapter = LoraConfig(task_type="CAUSAL_LM", r=shape.rank, target_modules="all-linear")
        return get_peft_model(model, adapter) if shape.lora else model


def build_trainer(shape: Shape, steps: int, folder: str, callbacks: list[Any]) -> SFTTrainer:
    """With TRL's defaults: bf16, activation checkpointing, fused AdamW and clipping."""
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = SFTConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        max_length=shape.length,
        use_cpu=not torch.cuda.is_available(),
        **quiet,
    )
    trainer = SFTTrainer(
        build_model(shape, args.device),
        args,
        train_dataset=Dataset.from_list(chats(shape, steps * BATCH, seed=0)),
        processing_class=tokenizer(shape.vocabulary),
        callbacks=callbacks,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer
