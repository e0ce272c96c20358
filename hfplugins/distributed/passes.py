"""Running a model that may be sharded, outside the passes that its engine makes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from ..isolation import Patches
from . import ranks
from .parameters import gathered, is_partition, is_partitioned


@contextmanager
def gathered_per_module(model: nn.Module) -> Iterator[None]:
    """Let a partitioned model that no engine runs make passes without gradients, one whole module at a time."""
    running: list[ExitStack] = []

    def gather(module: nn.Module, *_: Any) -> None:
        running.append(ExitStack())
        running[-1].enter_context(gathered(module.parameters(recurse=False)))

    with ExitStack() as hooks:
        for module in model.modules():
            if any(map(is_partition, module.parameters(recurse=False))):
                hooks.enter_context(module.register_forward_pre_hook(gather))
                hooks.enter_context(module.register_forward_hook(lambda *_: running.pop().close(), always_call=True))
        yield


@contextmanager
def unsharded(prepared: Any) -> Iterator[None]:
    """Under ZeRO-3, make the whole model local, so that ranks may run it any number of times in this context."""
    if not is_partitioned(prepared):
        yield
        return
    from trl.models.utils import add_hooks, remove_hooks

    prepared.empty_partition_cache()  # a prefetch may still be under way
    with gathered(prepared.parameters()):
        remove_hooks(prepared)
        try:
            yield
        finally:
            add_hooks(prepared)


def release_gathered(prepared: Any) -> None:
    """Drop the whole parameters that a sharded model keeps after a forward pass, which a write would not reach."""
    if is_partitioned(prepared):
        prepared.empty_partition_cache()
    for module in prepared.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_sharded(model: nn.Module) -> bool:
    """Whether a pass needs every rank."""
    return is_partitioned(model) or any(isinstance(module, FSDPModule) for module in model.modules())


def generate_together(model: Any, **options: Any) -> Any:
    """`model.generate`, however the model is sharded. Every rank must call, and waits for the longest answer."""
    generate = model.generate
    with Patches() as patches:
        if isinstance(model, FSDPModule) and not isinstance(model, PreTrainedModel):
            # An adapter's `generate` goes around the call in which FSDP gathers the outermost weights.
            patches.set(model, "forward", generate)
            generate = model
        return generate(**options, synced_gpus=is_sharded(model) and ranks.world_size() > 1)


@contextmanager
def outside_engine(engine: Any | None) -> Iterator[None]:
    """For a forward pass that goes around the engine: with its autocast, and without its gradient reduction."""
    with Patches() as patches:
        if engine is not None:
            from deepspeed.runtime.torch_autocast import autocast_if_enabled

            patches.enter_context(autocast_if_enabled(engine))
            # ZeRO-3 reduces a block of experts from a hook on the module, which `autograd.grad` would set off too.
            reducers = {handle.id for handle in getattr(engine.optimizer, "_leaf_module_hooks", ())}
            for module in getattr(engine.optimizer, "leaf_parameters", ()):
                others = {key: hook for key, hook in module._backward_hooks.items() if key not in reducers}
                patches.set(module, "_backward_hooks", others)
        yield


def engine_loss_scale(engine: Any) -> float:
    """What DeepSpeed multiplies the loss by before backward."""
    scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None) or engine.torch_autocast_z0_gradscaler
    return float(scaler.get_scale() if scaler else getattr(engine.optimizer, "loss_scale", 1.0))
