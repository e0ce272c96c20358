"""Temporary changes to objects and to the random state, and their undoing."""

import copy
import functools
import hashlib
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

# Larger tensors are weights or lookup tables (quantised layers keep theirs in buffers), not running statistics.
_LARGEST_STATISTIC = 2**18


class Patches(ExitStack):
    """Attributes set on single instances. Closing removes them in reverse order."""

    def set(self, target: Any, name: str, value: Any) -> None:
        self.keep(target, name)
        vars(target)[name] = value

    def keep(self, target: Any, name: str) -> None:
        """Undo on closing whatever anyone does to this attribute."""
        attributes = vars(target)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)

    def wrap(self, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Route `target.name(...)` to `wrapper(original, ...)`."""
        original = getattr(target, name)
        self.set(target, name, functools.update_wrapper(functools.partial(wrapper, original), original))


def derive_seed(*key: object) -> int:
    """A seed that depends on `key` alone, in any process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


@contextmanager
def preserved_rng(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Give back the random state of Python, NumPy, the CPU and `devices`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def seeded_rng(seed: int, devices: Collection[torch.device] = ()) -> Iterator[None]:
    """Draw from `seed` on the CPU and `devices`, and leave the run's own random state where it was."""
    with preserved_rng(devices):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def preserved_attributes(target: Any, skip: Callable[[str], bool]) -> Iterator[None]:
    """Let counters and metric lists on `target` be written to, and discard what was written."""
    attributes = vars(target)
    before = dict(attributes)
    attributes.update({name: _scratch(value) for name, value in before.items() if not skip(name)})
    try:
        yield
    finally:
        attributes.clear()
        attributes.update(before)


@contextmanager
def preserved_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Discard writes to buffers, and to the plain attributes that describe them (dynamic RoPE keeps both)."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(preserved_attributes(module, skip=lambda name: name != "_buffers"))
        yield


@contextmanager
def without_router_loss(model: nn.Module) -> Iterator[None]:
    """Turn off a mixture of experts' load-balancing loss, which breaks on a cache and on a mask of ours."""
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    with Patches() as patches:
        for config in configs.values():
            if getattr(config, "output_router_logits", False):
                patches.set(config, "output_router_logits", False)
        yield


@contextmanager
def eval_mode(model: nn.Module, *, router_loss: bool = False, differentiable: bool = False) -> Iterator[None]:
    """Switch to eval mode, by default without the router's loss, then give every module its own mode back.

    A model with kernels from the Hub swaps them with its mode. `differentiable` takes those of training, since the
    others may have no backward.
    """
    modes = [(module, module.training) for module in model.modules()]
    with_kernels = [(module, training) for module, training in modes if vars(module).get("_use_kernels")]
    try:
        with Patches() as patches:
            for module, training in with_kernels if differentiable else ():
                patches.set(module if training else module.train(), "_use_kernels", False)
            model.eval()
        with nullcontext() if router_loss else without_router_loss(model):
            yield
    finally:
        for module, training in with_kernels:
            if training != differentiable:
                module.train(training)
        for module, training in modes:
            vars(module)["training"] = training  # a module's `__setattr__` is slow, and a GPU would wait for it


def _scratch(value: Any, depth: int = 3) -> Any:
    """A copy that is deep enough for `self._metrics[mode][key].append(...)` and `self.seen += n`."""
    if type(value) is torch.Tensor and value.numel() <= _LARGEST_STATISTIC and not value.requires_grad:
        return value.clone()
    if not isinstance(value, dict | list | set | deque):
        return value
    duplicate = copy.copy(value)
    if isinstance(duplicate, dict) and depth > 1:
        for key, item in list(duplicate.items()):
            duplicate[key] = _scratch(item, depth - 1)
    return duplicate
