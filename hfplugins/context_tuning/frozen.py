"""The language model: a frozen view of the user's, which shares its weights and leaves it as it was."""

import copy
import weakref
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn

from ..compat import has_adapter
from ..distributed import ranks
from ..distributed.engine import is_placed
from ..distributed.parameters import full_state_dict, full_tensor, gathered, is_partition, is_partitioned
from ..distributed.quantised import keep_differentiable
from ..errors import UsageError
from ..isolation import Patches
from ..lm.adapters import rewrites_weights
from ..lm.loading import Name, SavedWeights, default_dtype, find_adapter, is_causal_lm, load_config, load_model

_ATTENTIONS = ("eager", "sdpa")
_LAYERS = ("full_attention", "sliding_attention", "global")
_LOADED: weakref.WeakSet[Any] = weakref.WeakSet()  # the models that `load` gave, whose names stand for their weights


class FrozenModel:
    """A frozen view of a causal model. Its `model` holds any LoRA layers of the given one, unmerged."""

    def __init__(self, given: Any, device: torch.device) -> None:
        if isinstance(given, Name):
            given = load(given, dtype=default_dtype(device))
        _check(given)
        self._view = _view_of(given)
        self.model = self._view.get_base_model() if isinstance(self._view, PeftModel) else self._view
        self.has_adapter = has_adapter(given)
        if not (is_placed(self.model) or is_partitioned(self.model)):
            self.model.to(device)
        # This is settled now, before an engine casts the weights or the files are replaced.
        unknown = given not in _LOADED and self.model.name_or_path
        self._is_changed = bool(unknown) and not all(ranks.gather(_equals_its_files(self.model)))
        self.needs_saving = self.has_adapter or self._is_changed

    def save(self, folder: Path) -> None:
        """Write what the model's name would not load: its adapter, and weights that were changed in memory."""
        if self.model.name_or_path and Path(self.model.name_or_path).resolve() == folder.resolve():
            raise UsageError(f"Saving would overwrite the model in {folder}. Choose another folder.")
        if ranks.rank() == 0:  # transformers would load these of an earlier save too
            for name in ("config.json", "adapter_config.json"):
                (folder / name).unlink(missing_ok=True)
        with Patches() as patches:
            if self._is_changed:
                self._save_weights(folder)
                for config in filter(rewrites_weights, getattr(self._view, "peft_config", {}).values()):
                    patches.set(config, "init_lora_weights", True)  # the saved weights are rewritten already
            if self.has_adapter:
                self._save_adapter(folder)

    def _save_weights(self, folder: Path) -> None:
        state = full_state_dict(self.model)
        if ranks.rank() == 0:
            plain = {key: tensor for name, tensor in state.items() if (key := _name_without_adapter(name, self.model))}
            with Patches() as patches:
                patches.set(self.model, "_hf_peft_config_loaded", False)  # or it writes the adapter alone
                self.model.save_pretrained(folder, state_dict=plain)

    def _save_adapter(self, folder: Path) -> None:
        """Write the adapter that the given model had. Every rank must call it."""
        (active,) = _active_adapters(self._view)
        chosen = {"selected_adapters": [active]} if isinstance(self._view, PeftModel) else {}
        with gathered(p for name, p in self._view.named_parameters() if f".{active}" in name):
            if ranks.rank() == 0:
                self._view.save_pretrained(folder, **chosen)
                for path in list((folder / active).glob("*")):  # where PEFT puts one that has a name
                    path.replace(folder / path.name)


def load(name: Name, **options: Any) -> Any:
    """A causal model by name, with any LoRA adapter. `options` are those of `from_pretrained`."""
    if (adapter := find_adapter(name, **options)) and adapter.is_prompt_learning:
        raise UsageError(f"{name} is a prefix already. Give its base model.")
    model = load_model(name, **options)
    if len({each.get_text_config().vocab_size for each in (model.config, load_config(name, **options))}) == 1:
        _LOADED.add(model)  # unless its adapter has added tokens
    return model


def _active_adapters(model: Any) -> list[str]:
    return model.active_adapters if isinstance(model, PeftModel) else model.active_adapters()


def refusal(model: Any, reason: str) -> UsageError:
    return UsageError(f"Context Tuning cannot use {type(model).__name__}: {reason}")


def _check(model: Any) -> None:
    if has_adapter(model) and len(_active_adapters(model)) > 1:
        raise refusal(model, "it has several active adapters. Combine them with `add_weighted_adapter`.")
    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning:
            raise refusal(model, "it has a prefix already. Give its base model.")
        model = model.get_base_model()
    if not is_causal_lm(model):
        raise refusal(model, "it is not a causal language model.")
    config = model.config.get_text_config()
    if config._attn_implementation not in _ATTENTIONS:
        raise refusal(model, f'{config._attn_implementation} takes no mask. Load it with attn_implementation="sdpa".')
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ()
    if others := [kind for kind in kinds if kind not in _LAYERS]:
        raise refusal(model, f"it has {others[0]} layers, which do not go by a mask over the cache.")


def _view_of(model: nn.Module) -> Any:
    """New modules over the same weights, so that no flag, hook, cast or partition reaches the user's."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        plain = type(parameter) is nn.Parameter and not is_partition(parameter)  # others carry their own state
        memo[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False) if plain else parameter
    view: Any = copy.deepcopy(model, memo)
    for module in view.modules():
        if not hasattr(module, "_hf_hook"):  # an earlier trainer's `forward` would run the original
            vars(module).pop("forward", None)
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False
        if getattr(vars(module).get("config"), "output_router_logits", False):  # its loss cannot read a mask of ours
            module.config.output_router_logits = False
    keep_differentiable(view)
    return view.requires_grad_(False).eval()


def _name_without_adapter(name: str, model: Any) -> str | None:
    """The name that a weight has in the plain model. None for one of an adapter's."""
    if any(adapter in name.split(".") for adapter in getattr(model, "peft_config", None) or ()):
        return None
    return name.replace(".base_layer", "").replace(".original_module", "").replace(".token_adapter", "")


def _equals_its_files(model: Any) -> bool:
    """Whether the model's name still loads its weights, which merging or training may have changed.

    Every rank must call it. Quantised weights, and those that loading renames or fuses, are not compared.
    """
    own = {
        _name_without_adapter(name, model): parameter
        for name, parameter in model.named_parameters()
        if type(parameter) is nn.Parameter and parameter.is_floating_point() and not parameter.is_meta
    }
    # Beside quantised weights, PEFT casts the others up from the dtype that they were loaded in.
    rounded = (torch.bfloat16, torch.float16) if getattr(model, "is_quantized", False) else ()
    equal = []
    try:
        saved = SavedWeights(model.name_or_path, local_files_only=True)
        for key in saved:
            if (parameter := own.get(key, own.get(f"{model.base_model_prefix}.{key}"))) is not None:
                whole, tensor = full_tensor(parameter).cpu(), saved[key]
                equal.append(any(whole.equal(tensor.to(dtype).to(whole.dtype)) for dtype in (whole.dtype, *rounded)))
    except (OSError, ValueError):
        return False
    return bool(saved) and all(equal)
