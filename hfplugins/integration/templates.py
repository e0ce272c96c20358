"""The tokenizer and chat template that a trainer's rows went through."""

import copy
from typing import Any

from transformers import Trainer

from ..lm.chat_template import text_tokenizer
from .trainers import framework_of


def tokenizer_of(trainer: Trainer) -> Any:
    """Under a framework with templates of its own, it is a copy that renders chats as the framework does."""
    tokenizer = text_tokenizer(trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None))
    if tokenizer is None or (template := framework_of(trainer).chat_template(tokenizer)) is None:
        return tokenizer
    tokenizer = copy.copy(tokenizer)
    vars(tokenizer).update(chat_template=template.source, apply_chat_template=template.apply)
    return tokenizer
