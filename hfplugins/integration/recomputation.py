"""Activation checkpointing in the passes that plugins make."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from ..isolation import Patches
from .reentry import FUNCTION, checkpoint_without_reentry, refuse_reentry


class Recomputation:
    """The checkpointed layers of a model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modules: list[Any] = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self._is_checked = False

    def arrange(self, patches: Patches) -> None:
        """Let a pass that `autograd.grad` differentiates recompute what training does, in eval mode too."""
        checkpoint_without_reentry(self._modules, patches)
        if not (layers := list(filter(_is_checkpointed, self._modules))):
            return
        resting = [layer for layer in layers if not layer.training]
        for layer in layers:
            patches.set(layer, FUNCTION, partial(_run_layer, layer, layer.training, vars(layer)[FUNCTION]))
            patches.keep(layer, "training")

        def wake(*_: Any) -> None:  # a layer calls its function only in training mode, and maybe only with gradients
            for layer in resting:
                layer.training = torch.is_grad_enabled()

        if resting:
            patches.enter_context(self._model.register_forward_pre_hook(wake))

    def check(self, loss: Tensor) -> None:
        """Refuse a model that checkpoints in a way of its own, which `arrange` cannot reach."""
        if self._is_checked or not loss.requires_grad:
            return
        if any(module.training and module.gradient_checkpointing for module in self._modules):
            refuse_reentry(loss)
            self._is_checked = True


def _is_checkpointed(module: nn.Module) -> bool:
    is_layer = isinstance(module, GradientCheckpointingLayer)
    return is_layer and bool(module.gradient_checkpointing) and FUNCTION in vars(module)


def _run_layer(
    layer: nn.Module,
    training: bool,
    checkpoint: Callable[..., Any],
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def in_its_mode(*args: Any) -> Any:  # some layers have dropout of their own
        before, layer.training = layer.training, training
        try:
            return forward(*args, **kwargs)
        finally:
            layer.training = before

    return checkpoint(in_its_mode, *args)
