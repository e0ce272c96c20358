"""Keeping reentrant activation checkpointing out of a probe. `autograd.grad` cannot see into it, and finds zeros."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils import checkpoint

from ..errors import UsageError
from ..isolation import Patches

FUNCTION = "_gradient_checkpointing_func"  # where a module of transformers keeps the function that checkpoints it
# Unsloth and ms-swift replace torch's function by one that is reentrant whatever it is asked, and keep the old one.
_PLACES = ("checkpoint", "_unsloth_pristine_checkpoint", "_old_checkpoint")


def checkpoint_without_reentry(modules: Iterable[nn.Module], patches: Patches) -> None:
    stock = _stock_checkpoint()
    for module in modules:
        if (own := vars(module).get(FUNCTION)) is not None:
            keywords = own.keywords if isinstance(own, partial) and own.func is stock else {}
            if keywords.get("use_reentrant", True):
                patches.set(module, FUNCTION, partial(stock, **keywords | {"use_reentrant": False}))


def refuse_reentry(loss: Tensor) -> None:
    """For a model that checkpoints by other means than transformers' function."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "Checkpoint" in node.name():
                raise UsageError(
                    f"This plugin takes gradients of its own, which cannot pass through the model's reentrant "
                    f"checkpointing ({node.name()}). Turn activation checkpointing off, or use transformers' own."
                )
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)


def _stock_checkpoint() -> Callable[..., Any]:
    found = [getattr(checkpoint, name) for name in _PLACES if hasattr(checkpoint, name)]
    return next((each for each in found if _is_torchs(each)), found[0])


def _is_torchs(function: Any) -> bool:
    """`functools.wraps` copies a function's name and module, but not its globals."""
    packages = (getattr(each, "__globals__", {}).get("__name__", "") for each in (function, inspect.unwrap(function)))
    return all(name.startswith("torch.") for name in packages)
