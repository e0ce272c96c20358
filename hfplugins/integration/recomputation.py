"""Activation checkpointing in the passes that plugins make."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from ..distributed import ranks
from ..distributed.passes import is_sharded
from ..isolation import Patches
from .reentry import FUNCTION, checkpoint_without_reentry, refuse_reentry

T = TypeVar("T")


class Recomputation:
    """The checkpointed layers of a model on these `devices`."""

    def __init__(self, model: nn.Module, devices: set[torch.device]) -> None:
        self._model = model
        self._modules: list[Any] = [module for module in model.modules() if hasattr(module, "gradient_checkpointing")]
        self._is_checked = False
        # Of several ranks, one that ran out of memory could not try again alone.
        self._may_skip = len(devices) == ranks.world_size() == 1 and not is_sharded(model)
        self._device = next(iter(devices))
        self._has_room: Callable[[], bool] = bool
        self._has_skipped = False

    def sparingly(self, run: Callable[[], T]) -> T:
        """Call `run`, whose layers keep their activations while a GPU has room. It must be safe to call twice."""
        if self._may_skip:
            self._has_room, self._has_skipped = _room_test(self._device), False
            try:
                return run()
            except torch.OutOfMemoryError:
                if not self._has_skipped:
                    raise
                self._may_skip = False
            finally:
                self._has_room = bool
        return run()  # outside the handler, whose traceback holds the activations

    def arrange(self, patches: Patches) -> None:
        """Let a pass that `autograd.grad` differentiates recompute what training does, in eval mode too."""
        checkpoint_without_reentry(self._modules, patches)
        if not (layers := list(filter(_is_checkpointed, self._modules))):
            return
        resting = [layer for layer in layers if not layer.training]
        for layer in layers:
            patches.set(layer, FUNCTION, partial(self._run_layer, layer, layer.training, vars(layer)[FUNCTION]))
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

    def _run_layer(
        self,
        layer: nn.Module,
        training: bool,
        checkpoint: Callable[..., Any],
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        def in_its_mode(*args: Any) -> Any:  # some layers have dropout of their own
            before, layer.training = layer.training, training
            try:
                return forward(*args, **kwargs)
            finally:
                layer.training = before

        if not self._has_room():
            return checkpoint(in_its_mode, *args)
        self._has_skipped = True
        return in_its_mode(*args)


def _is_checkpointed(module: nn.Module) -> bool:
    is_layer = isinstance(module, GradientCheckpointingLayer)
    return is_layer and bool(module.gradient_checkpointing) and FUNCTION in vars(module)


def _room_test(device: torch.device) -> Callable[[], bool]:
    """Whether half of the GPU is free, with other processes counted as they are now. A CPU never has room."""
    if device.type != "cuda":
        return bool
    free, total = torch.cuda.mem_get_info(device)
    limit = free + torch.cuda.memory_reserved(device) - total // 2
    return lambda: torch.cuda.memory_allocated(device) < limit
