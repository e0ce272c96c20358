"""Unsloth's models, which any trainer may hold. Their `generate` and their loss are not transformers'."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..isolation import Patches

_SWITCHED = ("gradient_checkpointing", "_flag_for_generation", "_unsloth_train_mode_asserted")
_LOGITS = "UNSLOTH_RETURN_LOGITS"


def is_unsloth(model: nn.Module) -> bool:
    return hasattr(model, "for_inference")


@contextmanager
def training_state_kept(model: nn.Module) -> Iterator[None]:
    """Its `generate` turns checkpointing off and padding to the left, and in eval mode leaves them so.

    The training passes ignore the attention mask, and would then attend to the padding.
    """
    with Patches() as patches:
        for module in model.modules() if is_unsloth(model) else ():
            for name in _SWITCHED:
                patches.keep(module, name)
            if (config := vars(module).get("config")) is not None:
                patches.keep(config, "use_cache")
            if (saved := vars(module).get("_saved_temp_tokenizer")) is not None:
                patches.keep(saved, "padding_side")
        yield


def keep_all_logits(model: nn.Module, patches: Patches) -> None:
    if is_unsloth(model):
        patches.callback(os.environ.update, {_LOGITS: os.environ.get(_LOGITS, "0")})
        os.environ[_LOGITS] = "1"
