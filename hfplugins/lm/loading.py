"""What a user hands over beside the model that trains: tokenizers, frozen models and `evaluate` modules."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from ..distributed.engine import is_placed
from ..distributed.parameters import frozen_copy, is_partitioned
from ..errors import UsageError

Name = str | os.PathLike  # on the Hub, or of a folder


def load_tokenizer(names: Sequence[Any], argument: str = "processing_class", **options: Any) -> Any:
    """That of the first name which has one. An adapter may have its own, or leave it to its base model."""
    if not (known := [name for name in names if name and isinstance(name, Name)]):
        raise UsageError(f"The model has no name to load its tokenizer by. Pass `{argument}`.")
    cause: Exception
    for name in known:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            cause = error
            continue
        # From a model's config alone, transformers builds one that has little more than its special tokens.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) > 1:
            return tokenizer
        cause = FileNotFoundError("it has no vocabulary. Save the tokenizer beside the model.")
    raise UsageError(f"Cannot load the tokenizer of `{known[0]}`: {cause}") from cause


def held_whole(model: Any, device: torch.device) -> Any:
    """A frozen model that this rank can run at its own pace. One that ZeRO-3 split as it loaded is copied."""
    model = frozen_copy(model) if is_partitioned(model) else model
    return model if is_placed(model) else model.to(device)


def load_evaluate_module(source: str, problem: str) -> Any:
    """`problem` says what else the name is not."""
    try:
        import evaluate
    except ImportError:
        raise UsageError(f"{problem}. For a metric of `evaluate`, install `hfplugins[metrics]`.") from None
    try:
        return evaluate.load(source, keep_in_memory=True)
    except (OSError, ImportError) as error:
        raise UsageError(f"{problem}, and `evaluate` cannot load it: {error}") from error
