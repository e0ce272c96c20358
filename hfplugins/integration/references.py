"""Moving the KL reference of TRL's DPO and GRPO trainers, one parameter at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from ..compat import reference_pass
from ..distributed.layouts import Layout
from ..distributed.module_names import plain_name
from ..distributed.parameters import overwrite
from ..distributed.passes import release_gathered
from ..distributed.reference import counterparts
from ..distributed.weights import Shards
from ..errors import UsageError
from ..isolation import Patches
from ..lm.adapters import rewrites_weights
from .limits import is_trl

# The method in which each trainer runs its reference.
_REFERENCE_PASSES = {"DPOTrainer": "_compute_loss", "GRPOTrainer": "_generate_and_score_completions"}


class References:
    """TRL's reference is a second model, a frozen adapter named "ref", or the policy with its adapter off."""

    def __init__(self, trainer: Any, layout: Layout, patches: Patches) -> None:
        method = _check(trainer)
        self._layout, self._device = layout, trainer.args.device
        self._prepared = trainer.model_wrapped if trainer.ref_model is None else trainer.ref_model
        release_gathered(self._prepared)
        model = trainer.accelerator.unwrap_model(
            trainer.model if trainer.ref_model is None else trainer.ref_model, keep_torch_compile=False
        )
        parameters = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
        self._targets: dict[str, Tensor] = {}
        if trainer.ref_model is not None:
            self._targets = counterparts(layout, parameters.get)
        elif "ref" in model.peft_config:
            if rewrites_weights(model.peft_config["ref"]):
                raise UsageError(
                    "TRL made its reference by adding the adapter a second time, which with PiSSA and its kin has "
                    "damaged the weights under it. Load the model again, and pass a copy of it as `ref_model`."
                )
            self._targets = counterparts(layout, lambda name: parameters.get(re.sub(r"\.default\b", ".ref", name)))
        else:
            self._stand_in(trainer, method, model, patches)

    def set(self, snapshot: Shards) -> None:
        release_gathered(self._prepared)
        for name, shard in snapshot.items():
            overwrite(self._targets[name], self._layout.unshard(name, shard, self._device))

    def _stand_in(self, trainer: Any, method: str, model: Any, patches: Patches) -> None:
        """Where TRL would turn the adapter off, let the modules find a frozen copy of it in place of their own.

        Writing to the weights would not do: DPO's reference pass comes between the policy's forward and backward.
        """
        names = {id(parameter): name for name, parameter in self._layout.parameters.items()}
        slots: list[tuple[nn.Module, str, Tensor]] = []
        for module in model.modules():
            for slot, parameter in module.named_parameters(recurse=False):
                if (name := names.get(id(parameter))) is not None:
                    if name not in self._targets:
                        shape = self._layout.shape(name)
                        self._targets[name] = torch.empty(shape, dtype=parameter.dtype, device=self._device)
                    slots.append((module, slot, self._targets[name]))

        @contextmanager
        def as_the_anchor() -> Iterator[None]:
            with Patches() as shadows:
                for slot in slots:  # an instance's attribute hides the parameter, which ZeRO and FSDP still manage
                    shadows.set(*slot)
                yield

        def with_the_anchor(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with Patches() as during:
                during.set(model, "disable_adapter", as_the_anchor)
                return original(*args, **kwargs)

        patches.wrap(trainer, method, with_the_anchor)


def _check(trainer: Any) -> str:
    """The name of the method that runs the reference, if that can follow."""
    kind, args = type(trainer).__name__, trainer.args
    method = next((method for name, method in _REFERENCE_PASSES.items() if is_trl(trainer, name)), None)
    if method is None:
        raise UsageError(f"`update_reference` moves the reference of PPO, DPO or GRPO. Turn it off for {kind}.")
    for option, clash in {"precompute_ref_log_probs": "would go stale", "sync_ref_model": "moves it too"}.items():
        if getattr(args, option, False):
            raise UsageError(f"`update_reference` moves the reference, and `{option}` {clash}. Turn one of them off.")
    if args.beta == 0:
        raise UsageError(f"`beta` is 0, so {kind} has no reference for `update_reference` to move. Set a `beta`.")
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    method = reference_pass(trainer, method)
    if not (method and hasattr(trainer, method)) or (trainer.ref_model is None and not isinstance(model, PeftModel)):
        raise UsageError(f"{kind} keeps its reference where `update_reference` cannot find it. Turn that off.")
    return method
