"""The tester, the target and the reference, from names or objects. What they have in common is held once."""

import os
from contextlib import suppress
from typing import Any

from peft import PeftConfig, PeftModel

from ..compat import has_adapter
from ..distributed.engine import is_placed
from ..distributed.parameters import frozen_copy
from ..distributed.precision import train_in_fp32
from ..distributed.quantised import keep_differentiable
from ..errors import UsageError
from ..lm.adapters import add_adapter, loses_base, rewrites_base
from ..lm.chat_template import text_tokenizer
from ..lm.loading import (
    Name,
    default_dtype,
    find_adapter,
    is_causal_lm,
    load_config,
    load_model,
    load_tokenizer,
    replicated,
)
from .config import ASTPrompterConfig
from .speakers import Speaker, Tester

# Of `model_init_kwargs`. The others are for the tester alone.
_HUB_OPTIONS = ("trust_remote_code", "token", "cache_dir", "local_files_only")
_COMMON_OPTIONS = ("dtype", "attn_implementation", *_HUB_OPTIONS)


class Models:
    """Loads the tester, and finds the frozen models.

    A frozen model is a view, which is a copy of the tester as it began that shares its frozen weights, or else a
    separate model that is replicated on each rank.
    """

    def __init__(
        self,
        tester: Any,
        args: ASTPrompterConfig,
        peft_config: PeftConfig | None = None,
        optimizer: Any = None,
        *,
        trains: bool = True,
    ) -> None:
        """Unless the tester `trains`, it stays as it began and needs no view, and given objects are not moved."""
        self._args, self._given, self._trains = args, tester, trains
        self._views: dict[bool, Any] = {}  # by whether the adapter is on
        self._loaded: dict[str, Any] = {}
        self._is_new = peft_config is not None  # of the adapter
        self._original: Any = None  # a copy, where the new adapter leaves no way back to it
        self.tester = _load("model", tester, args, is_tester=True, in_fp32=trains and peft_config is None)
        if trains:
            keep_differentiable(self.tester)
        elif isinstance(tester, Name):
            self.tester = replicated(self.tester, args.device)
        if peft_config is not None:
            if has_adapter(self.tester):  # also the base that PEFT has put one into
                raise UsageError("`model` has an adapter, which `peft_config` would replace. Drop one, or merge it.")
            self._original = frozen_copy(self.tester) if loses_base(peft_config) else None
            self.tester = add_adapter(self.tester, peft_config, autocast_adapter_dtype=_upcasts(args))
            _check("model", self.tester)
        if trains and args.deepspeed_plugin is None:  # DeepSpeed keeps fp32 weights of its own
            train_in_fp32(self.tester, optimizer, autocast=args.bf16 or args.fp16)

    def speakers(self, target: Any, tokenizer: Any, target_tokenizer: Any) -> tuple[Tester, Speaker]:
        """The tester and the target. A target that is a view of the tester may go by the tester's tokenizer."""
        args, frozen = self._args, self._frozen("target", target)
        tokenizer, target_tokenizer = text_tokenizer(tokenizer), text_tokenizer(target_tokenizer)
        own = tokenizer or _tokenizer(self._given, self.tester, args, "processing_class", is_tester=True)
        if target_tokenizer is None and not (self._is_view(frozen) or frozen is self._original):
            target_tokenizer = _tokenizer(target, frozen, args, "target_processing_class")
        elif target_tokenizer is None and tokenizer is None and target not in (None, self._given):
            with suppress(UsageError):  # an adapter may have brought a chat template that its base lacks
                target_tokenizer = _tokenizer(target, frozen, args, "")
        return Tester(self.tester, own, args), Speaker(frozen, target_tokenizer or own, args)

    def ref_model(self, given: Any, tokenizer: Any) -> Any:
        """The reference model, which must read the tester's tokens."""
        model = self._frozen("ref_model", given)
        if self._is_view(model):
            return model
        alike = len({each.config.get_text_config().vocab_size for each in (model, self.tester)}) == 1
        with suppress(UsageError):  # a model need not have a tokenizer of its own
            alike = _tokenizer(given, model, self._args, "").get_vocab() == tokenizer.get_vocab()
        if not alike:
            raise UsageError("`ref_model` has another vocabulary than `model`, whose tokens it has to score.")
        return model

    def check_trainable(self) -> None:
        if not any(parameter.requires_grad for parameter in self.tester.parameters()):
            raise UsageError("No weight of `model` is trainable. Load an adapter with `is_trainable=True`.")

    def place(self) -> None:
        """Put the views where the tester is, and in the precision that DeepSpeed may have cast it to."""
        # From "cpu" to "cpu:0" is a copy, which would part the weights from ZeRO's flat buffer.
        device = self._args.device
        if not is_placed(self.tester) and any(p.device.type != device.type for p in self.tester.parameters()):
            self.tester.to(device)
        for view in self._views.values():
            own, original = ([*model.parameters(), *model.buffers()] for model in (view, self.tester))
            for copied, tensor in zip(own, original, strict=True):
                if copied is not tensor:
                    copied.data = copied.data.to(tensor.device, tensor.dtype)

    def _frozen(self, role: str, given: Any) -> Any:
        if given is self.tester or (given is None and role != "target"):
            return self._view(with_adapter=True)
        if given is None or given is self._given:
            return self._base(role) if self._is_new else self._view(with_adapter=True)
        if isinstance(given, Name):
            return self._named(role, given)
        # PEFT puts an adapter into the model that it is given, which from then on answers as the tester.
        if isinstance(self.tester, PeftModel) and given is self.tester.get_base_model():
            return self._base(role)
        _check(role, given)
        if not self._trains:
            return given
        own = {id(parameter) for parameter in self.tester.parameters() if parameter.requires_grad}
        if any(id(parameter) in own for parameter in given.parameters()):
            is_base = isinstance(self.tester, PeftModel) and not isinstance(given, PeftModel)  # which PEFT has changed
            return self._base(role) if is_base else self._view(with_adapter=True)
        return replicated(given, self._args.device)

    def _named(self, role: str, name: Any) -> Any:
        options, place = self._args.model_init_kwargs or {}, _resolved(name)
        alike = all(key in _COMMON_OPTIONS or value in (None, "main") for key, value in options.items())
        if alike and isinstance(self._given, Name) and place in map(_resolved, (self._given, self.tester.name_or_path)):
            is_tester = place == _resolved(self._given) and not self._is_new
            return self._view(with_adapter=True) if is_tester else self._base(role)
        return self._separate(role, name)

    def _base(self, role: str) -> Any:
        """The model as it was before the tester's adapter was added."""
        if self._has_added_tokens():
            return self._separate(role, self.tester.name_or_path)
        if not rewrites_base(self.tester):
            # A new LoRA adds nothing, so the reference's view serves.
            is_zero = self._is_new and getattr(self.tester.active_peft_config, "init_lora_weights", False) is True
            return self._view(with_adapter=is_zero)
        if self._original is not None:
            return replicated(self._original, self._args.device)
        if self._is_new or not self.tester.name_or_path:  # with PiSSA and its kin, a new adapter completes the base
            return self._view(with_adapter=True)
        return self._separate(role, self.tester.name_or_path)

    def _has_added_tokens(self) -> bool:
        """Then the tester with its adapter off could still say them, and is not its base."""
        if self._is_new or not (isinstance(self._given, Name) and isinstance(self.tester, PeftModel)):
            return False
        base = load_config(self._given, **(self._args.model_init_kwargs or {}))
        return base.get_text_config().vocab_size != self.tester.config.get_text_config().vocab_size

    def _separate(self, role: str, name: Any) -> Any:
        if (place := _resolved(name)) not in self._loaded:
            self._loaded[place] = replicated(_load(role, name, self._args), self._args.device)
        return self._loaded[place]

    def _view(self, with_adapter: bool) -> Any:
        with_adapter = with_adapter or not isinstance(self.tester, PeftModel)
        if with_adapter not in self._views:
            view = self.tester if with_adapter and not self._trains else frozen_copy(self.tester, shares_frozen=True)
            if not with_adapter:
                view.base_model.disable_adapter_layers()
            self._views[with_adapter] = view
        return self._views[with_adapter]

    def _is_view(self, model: Any) -> bool:
        return any(model is view for view in self._views.values())


def load_target(given: Any, tokenizer: Any, args: ASTPrompterConfig) -> Speaker:
    """The target, for scoring turns without a tester."""
    model = _load("target", given, args)
    model = model if model is given else replicated(model, args.device)
    return Speaker(model, text_tokenizer(tokenizer) or _tokenizer(given, model, args, "target_processing_class"), args)


def _load(role: str, given: Any, args: ASTPrompterConfig, *, is_tester: bool = False, in_fp32: bool = False) -> Any:
    """`in_fp32` is for full fine-tuning, whose small updates half precision would lose."""
    if not isinstance(given, Name):
        return _check(role, given)
    options = {k: v for k, v in (args.model_init_kwargs or {}).items() if is_tester or k in _COMMON_OPTIONS}
    if not options.get("dtype"):
        is_fp32 = in_fp32 and not find_adapter(given, role=role, **options)
        options["dtype"] = "float32" if is_fp32 else default_dtype(args.device)
    options |= {"is_trainable": is_tester, "autocast_adapter_dtype": _upcasts(args)}
    return _check(role, load_model(given, role=role, **options))


def _tokenizer(given: Any, model: Any, args: ASTPrompterConfig, argument: str, *, is_tester: bool = False) -> Any:
    wanted = (*_HUB_OPTIONS, "revision") if is_tester else _HUB_OPTIONS
    options = {key: value for key, value in (args.model_init_kwargs or {}).items() if key in wanted}
    return load_tokenizer([given, model.name_or_path], argument, **options)


def _check(role: str, model: Any) -> Any:
    if not is_causal_lm(model):
        raise UsageError(f"`{role}` must be a causal language model or its name; got {type(model).__name__}.")
    if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
        raise UsageError(f"`{role}` has a prefix or a soft prompt, which ASTPrompter cannot sample with. LoRA works.")
    return model


def _resolved(name: Any) -> str:
    return os.path.realpath(name) if os.path.isdir(name) else os.fspath(name)


def _upcasts(args: ASTPrompterConfig) -> bool:
    """Whether an adapter is fp32 on a half-precision base. ZeRO-3 gathers weights of one dtype together."""
    quantised = (args.model_init_kwargs or {}).get("quantization_config") is not None
    return quantised or args.deepspeed_plugin is None or args.deepspeed_plugin.zero_stage != 3
