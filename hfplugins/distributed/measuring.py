"""Running a user's scoring function in the middle of training, without a trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..errors import UsageError
from ..isolation import eval_mode, preserved_buffers, seeded_rng
from . import ranks
from .passes import outside_engine


@contextmanager
def isolated_eval(model: nn.Module, seed: int, *, router_loss: bool = False) -> Iterator[None]:
    """Eval mode, with random numbers of its own. Two scores under one seed differ by the weights and not by luck."""
    devices = _devices(model)
    with_buffers = [module for module in model.modules() if module._buffers]
    with eval_mode(model, router_loss=router_loss), seeded_rng(seed, devices), preserved_buffers(with_buffers):
        yield


def _devices(model: nn.Module) -> set[torch.device]:
    """Where it computes. Parameters that FSDP2 offloads are on the CPU, and their mesh is not."""
    parameters = list(model.parameters())
    meshes = {each.device_mesh.device_type for each in parameters if isinstance(each, DTensor)} - {"cpu"}
    current = {torch.device(kind, torch.get_device_module(kind).current_device()) for kind in meshes}
    return current | {each.device for each in parameters}


def measure(model: nn.Module, engine: Any | None, function: Callable[[nn.Module], Any], seed: int) -> float:
    """The ranks' mean of `function(model)`. `engine` is DeepSpeed's, if it runs."""
    with isolated_eval(model, seed), torch.no_grad(), outside_engine(engine):
        result = function(model)
    with ranks.failing_together():
        try:
            score = float(None if isinstance(result, str) else result)  # type: ignore[arg-type]
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"A score function must return one number on every rank; got {result!r:.80}.") from None
    return sum(ranks.gather(score)) / ranks.world_size()
