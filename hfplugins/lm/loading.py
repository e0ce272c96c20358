"""Loading by name: models, PEFT adapters on their base, tokenizers, single weights and `evaluate` modules.

Every `options` here holds keywords of `from_pretrained`, such as `dtype`, `revision` or `trust_remote_code`. A function
picks those that concern it, so one dict serves all. `role` is what an error calls the model, such as "target".
"""

import json
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    ProcessorMixin,
)
from transformers.utils import cached_file, find_adapter_config_file

from ..distributed.engine import is_placed
from ..distributed.parameters import frozen_copy, is_partitioned
from ..errors import UsageError
from ..messages import explained
from ..versions import require, require_prompt_learning
from .chat_template import text_tokenizer

Name = str | os.PathLike  # on the Hub, or of a folder

SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
WEIGHT_FILES = (*SAFETENSORS_FILES, "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_INNER_MODEL = re.compile(r"\.(language_model|text_model)\.")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def load_model(
    name: Name,
    from_pretrained: Callable[..., Any] | None = None,
    *,
    role: str = "model",
    adapter_config: PeftConfig | None = None,
    is_trainable: bool = False,
    autocast_adapter_dtype: bool = True,
    **options: Any,
) -> Any:
    """Load a model, or an adapter on its base as a `PeftModel`. The base grows to hold any tokens that were added.

    A frozen adapter whose folder also holds a full model is left to transformers, which puts it into that one.

    Args:
        from_pretrained: Loads the base from a name and `options`. By default, that of `model_class`.
        adapter_config: Stands in for the saved one.
        is_trainable: PEFT's option, as `autocast_adapter_dtype` is. Without an adapter they mean nothing.
    """
    name = os.fspath(name)
    from_pretrained = from_pretrained or model_class(name, role=role, **options).from_pretrained
    if options.get("quantization_config") is not None and options.get("device_map") is None:  # it cannot move later
        options["device_map"] = {"": PartialState().device if torch.accelerator.is_available() else "cpu"}
    adapter = adapter_config or find_adapter(name, role=role, **options)
    if adapter is not None and adapter.is_prompt_learning:
        require_prompt_learning()
    if adapter is None or (holds_full_model(name) and not is_trainable):
        if adapter is not None:
            require("An adapter in the folder of a full model")
        with _loading(role, name):
            return from_pretrained(name, **options)
    with explained(f"Cannot load the adapter `{name}` on `{adapter.base_model_name_or_path}`", OSError, ValueError):
        base = from_pretrained(adapter.base_model_name_or_path, **_base_options(adapter, options))
        peft_options = {"is_trainable": is_trainable, "autocast_adapter_dtype": autocast_adapter_dtype}
        return load_adapter(base, name, {"config": adapter_config, **peft_options}, **options)


def load_adapter(base: Any, name: str, peft_options: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """Put an adapter on a loaded model, which is changed in place."""
    _fit_vocabulary(base, name, options)
    return PeftModel.from_pretrained(base, name, **peft_options or {}, **hub_options(options))


def model_class(name: Name, *, role: str = "model", adapter: Iterable[str] = (), **options: Any) -> Any:
    """The auto class that loads a name as a model that generates text.

    Some vision-language models also load as their language model alone. That is taken, unless the name is an adapter
    whose layers have the names of the full model. `adapter` has the weights' names of one that is to go on it.
    """
    if getattr(config := load_config(name, role=role, **options), "is_encoder_decoder", False):
        return AutoModelForSeq2SeqLM
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForCausalLM
    adapted = adapter or SavedWeights(name, ADAPTER_FILES, **hub_options(options))
    is_text_only = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not any(map(_INNER_MODEL.search, adapted))
    return AutoModelForCausalLM if is_text_only else AutoModelForImageTextToText


def find_adapter(name: Name, *, role: str = "model", **options: Any) -> PeftConfig | None:
    """The adapter's config if `name` is an adapter, and otherwise None."""
    name, hub = os.fspath(name), hub_options(options)
    if name.startswith((".", "/", "~")) and not os.path.isdir(name):
        raise UsageError(f"Cannot load the {role} {name}, which is not a folder.")
    with _loading(role, name):
        return PeftConfig.from_pretrained(name, **hub) if find_adapter_config_file(name, **hub) else None


def load_config(name: Name, *, role: str = "model", **options: Any) -> Any:
    """The config of a model, or of an adapter's base. No weights are read."""
    if adapter := find_adapter(name, role=role, **options):
        name, options = adapter.base_model_name_or_path, _base_options(adapter, options)
    with _loading(role, os.fspath(name)):
        return AutoConfig.from_pretrained(name, **hub_options(options, "trust_remote_code"))


def load_tokenizer(names: Sequence[Any], argument: str = "processing_class", **options: Any) -> Any:
    """The tokenizer of the first name that has one. An adapter may have its own, or leave it to its base model.

    That of a vision-language model renders as its processor does. Whatever is not a name is skipped. `argument` is how
    the user can pass a tokenizer instead, and all `options` reach the tokenizer.
    """
    if not (known := [name for name in names if name and isinstance(name, Name)]):
        raise UsageError(f"The model has no name to load its tokenizer by. Pass `{argument}`.")
    cause: Exception
    for name, own in _with_bases(known, options):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **own)
        except (OSError, ValueError) as error:
            cause = error
            continue
        # From a model's config alone, transformers builds one that has little more than its special tokens.
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) > 1:
            return _as_processor(name, tokenizer, own)
        cause = FileNotFoundError("it has no vocabulary. Save the tokenizer beside the model.")
    raise UsageError(f"Cannot load the tokenizer of `{known[0]}`: {cause}") from cause


def load_evaluate_module(source: str, problem: str) -> Any:
    """A metric or measurement of `evaluate`. `problem` opens the error, and says what else the name is not."""
    try:
        import evaluate
    except ImportError:
        raise UsageError(f"{problem}. For a metric of `evaluate`, install `hfplugins[metrics]`.") from None
    with explained(f"{problem}, and `evaluate` cannot load it", OSError, ImportError):
        return evaluate.load(source, keep_in_memory=True)


def default_dtype(device: torch.device) -> str:
    """The `dtype` for a frozen model: the checkpoint's own, except on a CPU, where half precision is slow."""
    return "float32" if device.type == "cpu" else "auto"


def replicated(model: Any, device: torch.device) -> Any:
    """A frozen model, unsharded on `device`, so that this rank can run it alone. One that ZeRO-3 split is copied."""
    model = frozen_copy(model) if is_partitioned(model) else model
    return model if is_placed(model) else model.to(device)


def is_causal_lm(model: Any) -> bool:
    """Whether this is a decoder-only language model of transformers, with or without an adapter."""
    inner = model.get_base_model() if isinstance(model, PeftModel) else model
    return isinstance(inner, PreTrainedModel) and not inner.config.is_encoder_decoder and inner.can_generate()


def hub_options(options: Mapping[str, Any], *more: str) -> dict[str, Any]:
    """The options that say where a name's files are, and any that `more` names."""
    return {key: options[key] for key in (*_HUB_OPTIONS, *more) if options.get(key) is not None}


def find_file(name: Name, file: str, **options: Any) -> str | None:
    """The local path of one of a model's files, which is downloaded if need be. None if there is no such file."""
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(os.fspath(name), file, **hub_options(options), **lenient)


class SavedWeights(Mapping[str, Tensor]):
    """The tensors in the first of `files` that a model has, by their saved names, each read when it is asked for.

    The mapping is empty if the model has none of the files. A damaged file raises `UsageError`.
    """

    def __init__(self, name: Name, files: Sequence[str] = WEIGHT_FILES, **options: Any) -> None:
        self._name, self._options = name, options
        self._unpickled: dict[str, dict[str, Tensor]] = {}  # the last `.bin` file, which can only be read whole
        self._files: dict[str, str] = {}
        if file := next((file for file in files if find_file(name, file, **options)), None):
            with self._reading(file):
                path = self._path(file)
                if file.endswith(".json"):
                    self._files = json.loads(Path(path).read_bytes())["weight_map"]
                else:
                    tensors = safe_open(path, "pt") if file.endswith(".safetensors") else self._unpickle(path)
                    self._files = dict.fromkeys(tensors.keys(), file)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._files, key=self._files.__getitem__))

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        with self._reading(file := self._files[key]):
            path = self._path(file)
            return safe_open(path, "pt").get_tensor(key) if file.endswith(".safetensors") else self._unpickle(path)[key]

    def shape(self, key: str) -> tuple[int, ...]:
        if not (file := self._files[key]).endswith(".safetensors"):
            return tuple(self[key].shape)
        with self._reading(file):
            return tuple(safe_open(self._path(file), "pt").get_slice(key).get_shape())

    def paths(self) -> list[Path]:
        """The files that hold the tensors, which are downloaded if need be."""
        with self._reading("the weights"):
            return [Path(self._path(file)) for file in sorted(set(self._files.values()))]

    def _path(self, file: str) -> str:
        return cached_file(os.fspath(self._name), file, **hub_options(self._options))

    def _unpickle(self, path: str) -> dict[str, Tensor]:
        if path not in self._unpickled:
            try:
                self._unpickled = {path: torch.load(path, map_location="cpu", weights_only=True)}
            except pickle.UnpicklingError as error:  # whose message advises turning `weights_only` off
                raise ValueError("it is damaged, or holds more than tensors.") from error
        return self._unpickled[path]

    def _reading(self, file: str) -> AbstractContextManager[None]:
        damage = (OSError, ValueError, KeyError, EOFError, RuntimeError, AttributeError, SafetensorError)
        return explained(f"Cannot read {file} of `{self._name}`", *damage)


def _loading(role: str, name: str) -> AbstractContextManager[None]:
    where = "" if os.path.isdir(name) else ", which is no folder here, from the Hub"
    return explained(f"Cannot load the {role} `{name}`{where}", OSError, ValueError)


def holds_full_model(name: Name) -> bool:
    return Path(name, "config.json").is_file() and any(Path(name, file).is_file() for file in SAFETENSORS_FILES)


def _with_bases(names: Sequence[Name], options: dict[str, Any]) -> Iterator[tuple[Name, dict[str, Any]]]:
    """Each name with its options, and after an adapter its base."""
    for name in names:
        yield name, options
        with suppress(UsageError):
            if (adapter := find_adapter(name, **options)) and adapter.base_model_name_or_path:
                yield adapter.base_model_name_or_path, _base_options(adapter, options)


def _as_processor(name: Name, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    """A processor may need torchvision, which its text does not. Its chat template serves without."""
    if not any(find_file(name, file, **options) for file in _PROCESSOR_FILES):
        return tokenizer
    with suppress(ImportError, OSError, ValueError):
        if isinstance(processor := AutoProcessor.from_pretrained(name, **options), ProcessorMixin):
            return text_tokenizer(processor)
    if legacy := find_file(name, "chat_template.json", **options):
        tokenizer.chat_template = json.loads(Path(legacy).read_bytes())["chat_template"]
    return tokenizer


def _base_options(adapter: PeftConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `revision` and `subfolder` are the adapter's."""
    return {key: value for key, value in options.items() if key != "subfolder"} | {"revision": adapter.revision}


def _fit_vocabulary(base: Any, name: str, options: Mapping[str, Any]) -> None:
    """Resize the embeddings to those that the adapter saved, or else to its tokenizer, as PEFT's auto classes do."""
    embeddings, size = base.get_input_embeddings(), base.config.get_text_config().vocab_size
    module = next(path for path, each in base.named_modules() if each is embeddings)
    saved = SavedWeights(name, ADAPTER_FILES, **hub_options(options))
    for wrapper in ("", ".base_layer", ".token_adapter.base_layer"):
        if (key := f"base_model.model.{module}{wrapper}.weight") in saved:
            if saved.shape(key)[0] != size:
                base.resize_token_embeddings(saved.shape(key)[0], mean_resizing=False)
            return
    if find_file(name, "tokenizer_config.json", **hub_options(options)):
        with suppress(UsageError):  # the user may be passing another tokenizer
            if (needed := len(load_tokenizer([name], **hub_options(options, "trust_remote_code")))) > size:
                base.resize_token_embeddings(needed)
