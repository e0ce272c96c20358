"""The frozen policy of a KL penalty: a second model, the policy with its adapter off, or a snapshot of the policy."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError
from .layouts import Layout
from .module_names import plain_name
from .parameters import full_shape, local_weight, overwrite
from .passes import release_gathered
from .weights import Shards

_FINGERPRINTED = 4096  # values of each tensor
# Drawn afresh at each load, and of no effect on what a reference with a new adapter predicts.
_RANDOM = re.compile(r"^v_head\.|\.lora_A\.|\.lora_embedding_B\.")


class Reference:
    """`prepared` is what runs a forward pass, and `module` is the same model without its wrapper."""

    def __init__(self, prepared: nn.Module, module: nn.Module) -> None:
        self.prepared = prepared
        self.module = module
        self.follows = False  # whether a plugin sets it, and so restores it on resume

    def active(self) -> AbstractContextManager[object]:
        """The context in which the model is the reference."""
        return nullcontext()

    def tensors(self) -> dict[str, Tensor]:
        """Views of this rank's shard of the weights that the reference does not have in common with the policy."""
        return {name: local_weight(parameter) for name, parameter in self.module.named_parameters()}

    def follow(self, snapshot: Shards, layout: Layout) -> None:
        """Take these values of the policy's trainable weights, a parameter at a time."""
        release_gathered(self.prepared)
        own = {plain_name(name): p for name, p in self.module.named_parameters(remove_duplicate=False)}
        for name, target in counterparts(layout, own.get).items():
            overwrite(target, layout.unshard(name, snapshot[name], layout.parameters[name].device))
        self.follows = True

    def fingerprint(self) -> str:
        return fingerprint((name, p) for name, p in self.module.named_parameters() if not p.requires_grad)


class AdapterOff(Reference):
    def __init__(self, prepared: nn.Module, module: nn.Module, peft_model: Any) -> None:
        super().__init__(prepared, module)
        self._peft_model = peft_model

    @contextmanager
    def active(self) -> Iterator[None]:
        flags = [(parameter, parameter.requires_grad) for parameter in self.module.parameters()]
        try:
            with self._peft_model.disable_adapter():
                yield
        finally:
            for parameter, trains in flags:  # PEFT thaws the whole adapter, whatever the user had frozen
                parameter.requires_grad_(trains)

    def tensors(self) -> dict[str, Tensor]:
        return {}


class Snapshot(Reference):
    """The policy with its trainable weights as they are now. The frozen ones are not copied."""

    def __init__(self, prepared: nn.Module, module: nn.Module, layout: Layout) -> None:
        super().__init__(prepared, module)
        self._layout = layout
        self._shards = {name: layout.weight(name).clone() for name in layout.parameters}

    @contextmanager
    def active(self) -> Iterator[None]:
        policy = {name: self._layout.weight(name).clone() for name in self._shards}
        try:
            self._write(self._shards)
            yield
        finally:
            self._write(policy)

    def tensors(self) -> dict[str, Tensor]:
        return self._shards

    def follow(self, snapshot: Shards, layout: Layout) -> None:
        for name, shard in snapshot.items():
            self._shards[name].copy_(shard)
        self.follows = True

    def _write(self, shards: dict[str, Tensor]) -> None:
        torch._foreach_copy_([self._layout.weight(name) for name in shards], list(shards.values()))
        self._layout.publish()


def fingerprint(parameters: Iterable[tuple[str, Tensor]]) -> str:
    """A hash of values spread over these weights, which tells one model from another."""
    sha = hashlib.sha256()
    for name, parameter in parameters:
        if not _RANDOM.search(name):
            flat = local_weight(parameter).reshape(-1)
            sha.update(flat[:: max(1, len(flat) // _FINGERPRINTED)].float().cpu().numpy().tobytes())
    return sha.hexdigest()[:16]


def counterparts(layout: Layout, find: Callable[[str], Any]) -> dict[str, Tensor]:
    """For each trainable parameter of the policy, the reference's own, which `find` gives by the policy's name."""
    found = {name: find(name) for name in layout.parameters}
    for name, own in found.items():
        if own is None or own is layout.parameters[name] or full_shape(own) != layout.shape(name):
            raise UsageError(
                f"The reference cannot follow the anchor: it has no weight of its own like {name}. With an adapter, "
                'pass no `ref_model` and keep `bias="none"`; otherwise pass a copy of the model.'
            )
    return found
