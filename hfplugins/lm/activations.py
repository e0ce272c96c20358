"""Finding the attention outputs, and adding to the outputs of modules alike in a forward pass and its recomputation."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..distributed.module_names import Targets, match_modules, named_modules
from ..errors import UsageError

Sites = Mapping[str, nn.Module]

# Attention modules end in different places (BERT's and T5's include the residual), but all hold this projection.
_PROJECTION = re.compile(r"(o|out|output|c)_proj(ection)?|w?o|out|dense|out_lin|proj|(out_)?projection|linear_out")
_CROSS = re.compile(r"cross|encoder_att|encdec", re.IGNORECASE)
_TOWER = re.compile(r"vision|visual|audio")  # beside a language model, these would use up the perturbation


def find_sites(model: nn.Module, target_modules: Targets) -> dict[str, nn.Module]:
    """Each self-attention's output projection by name, or the modules that `target_modules` names."""
    if target_modules is not None:
        return match_modules(model, target_modules)
    modules = named_modules(model)
    sites = {name: _as_called(name, modules) for name in modules if _is_site(name, modules)}
    if not sites:
        raise UsageError(
            f"Found no self-attention output projection in {type(model).__name__}. "
            "Name the modules whose outputs to perturb in `target_modules`."
        )
    return {name: module for name, module in sites.items() if not _TOWER.search(name)} or sites


def attention_projections(model: nn.Module) -> list[str]:
    """The names of the linear layers in the language model's attention."""
    attentions = [
        (name, each) for name, each in model.named_modules() if _is_attention(each) and not _TOWER.search(name)
    ]
    return [
        f"{name}.{own}"
        for name, each in attentions
        for own, layer in each.named_children()
        if isinstance(layer, nn.Linear)
    ]


@dataclass(eq=False)
class Forward:
    """One call of the model. A loss may make several."""

    rows: int | None = None
    position_ids: Tensor | None = None


@dataclass(frozen=True)
class Call:
    """The `index`th time that a site ran while one loss was computed."""

    site: str
    index: int
    forward: Forward = field(compare=False)


Addend = Callable[[Call, Tensor], Tensor | None]


class Activations:
    """Hooks the modules of one model. `wrapped` is the model as the training loop calls it."""

    def __init__(self, model: nn.Module, wrapped: nn.Module) -> None:
        self._entries = [m for m in model.modules() if m is model or isinstance(m, PreTrainedModel)]
        self._compiled = any(_is_compiled(module) for module in wrapped.modules())

    def uncompiled(self) -> ExitStack:
        """Compiled code skips hooks that were added after it was traced, so hooked passes run eagerly."""
        stack = ExitStack()
        if self._compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return stack

    @contextmanager
    def adding(self, sites: Sites, addend: Addend) -> Iterator[None]:
        """Add `addend(call, output)` to each site's output. It must give the same tensor for the same call."""
        tracker = _Tracker(addend)
        with self.uncompiled() as hooks:
            for entry in self._entries:
                hooks.enter_context(entry.register_forward_pre_hook(tracker.enter, with_kwargs=True))
                hooks.enter_context(entry.register_forward_hook(tracker.leave, always_call=True))
            for name, module in sites.items():
                hooks.enter_context(module.register_forward_hook(partial(tracker.edit, name)))
            yield
        if not tracker.calls:
            raise UsageError(
                f"None of the hooked modules (such as {next(iter(sites))}) ran while the loss was computed. "
                "Pass `target_modules` that the model calls in its forward pass."
            )


class _Tracker:
    """Tells training calls from those of a reference pass, and first calls from recomputed ones."""

    def __init__(self, addend: Addend) -> None:
        self.addend = addend
        self.calls: dict[str, list[tuple[Call, Tensor]]] = defaultdict(list)
        self.forward = Forward()
        self.grad_modes: list[bool] = []

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.grad_modes:
            tokens = kwargs.get("input_ids", args[0] if args else None)
            self.forward = Forward(len(tokens) if isinstance(tokens, Tensor) else None, kwargs.get("position_ids"))
        self.grad_modes.append(torch.is_grad_enabled())

    def leave(self, *_: Any) -> None:
        del self.grad_modes[-1:]

    def edit(self, site: str, module: nn.Module, args: Any, output: Any) -> Any:
        # The grad mode counts as it was when the model was entered: DPO's reference pass has it off there,
        # while reentrant checkpointing switches it off only inside the layers.
        if not (self.grad_modes[-1] if self.grad_modes else torch.is_grad_enabled()):
            return None
        tensor = output[0] if isinstance(output, tuple) else output
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise UsageError(f"{site} does not return a float tensor. Pass other `target_modules`.")
        addend = self.addend(self._identify(site, tensor), tensor)
        if addend is None:
            return None
        tensor = tensor + addend.to(tensor.dtype)
        return (tensor, *output[1:]) if isinstance(output, tuple) else tensor

    def _identify(self, site: str, output: Tensor) -> Call:
        calls = self.calls[site]
        fingerprint = output.detach()[..., 0].sum(dtype=torch.float32)
        if not calls or not in_backward():
            calls.append((Call(site, len(calls), self.forward), fingerprint))
            return calls[-1][0]
        if len(calls) == 1:
            return calls[0][0]
        # A site that ran more than once is recognised by what it computed. Backward meets the last call first.
        nearest = min(reversed(range(len(calls))), key=lambda i: float((calls[i][1] - fingerprint).abs()))
        return calls.pop(nearest)[0]


def in_backward() -> bool:
    """Whether this forward call is activation checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def _is_compiled(module: nn.Module) -> bool:
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def _is_site(name: str, modules: dict[str, nn.Module]) -> bool:
    parts = name.split(".")
    parents = [modules[parent] for up in (1, 2) if (parent := ".".join(parts[:-up])) in modules]
    if _CROSS.search(name) or any(_is_cross(parent) for parent in parents):
        return False
    if isinstance(modules[name], nn.MultiheadAttention):  # which uses its projection's weight without calling it
        return parts[-1] != "multihead_attn"
    if not _PROJECTION.fullmatch(parts[-1].lower()) or not hasattr(modules[name], "weight"):
        return False
    if isinstance(parents[0], nn.MultiheadAttention):
        return False
    return _is_attention(parents[0]) or (parts[-2:-1] == ["output"] and _is_attention(parents[-1]))


def _as_called(name: str, modules: dict[str, nn.Module]) -> nn.Module:
    """The LoRA kernels of Axolotl and Unsloth end attention with a projection's weights, and never call it."""
    parent = modules[name.rpartition(".")[0]] if "." in name else None
    return parent if parent is not None and hasattr(parent, "apply_o") else modules[name]


def _is_attention(module: nn.Module) -> bool:
    return re.search(r"Attention|Attn|MLA$", type(module).__name__) is not None


def _is_cross(module: nn.Module) -> bool:
    return getattr(module, "is_cross_attention", False) is True or "CrossAtt" in type(module).__name__
