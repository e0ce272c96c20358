"""The tokenizer and chat template that a trainer's rows went through."""

from typing import Any

from transformers import Trainer

from ..lm.chat_template import text_tokenizer


def tokenizer_of(trainer: Trainer) -> Any:
    return text_tokenizer(trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None))
