"""Loading and saving value-head models, in the formats of TRL 0.11.

A full model is an ordinary checkpoint with two more tensors. An adapter has them in a `pytorch_model.bin` beside it.
"""

import json
import os
import pickle
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from peft import PeftConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.utils import cached_file, find_adapter_config_file

from ..distributed import ranks
from ..distributed.parameters import gathered, whole_state
from ..errors import NonFiniteError, UsageError

_HEAD, _BACKBONE = "v_head.", "pretrained_model."
_ADAPTER_HEAD_FILE = "pytorch_model.bin"
_WEIGHT_FILES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_KBIT_OPTIONS = ("use_gradient_checkpointing", "gradient_checkpointing_kwargs")


def load_backbone(auto_class: Any, source: Any, model_args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    options = dict(options)
    peft_config, trainable = options.pop("peft_config", None), options.pop("is_trainable", True)
    kbit_options = {name: options.pop(name) for name in _KBIT_OPTIONS if name in options}
    if options.pop("reward_adapter", None) is not None:
        raise UsageError("`reward_adapter` is not supported. Load the reward model apart, and pass its scores.")
    if peft_config is not None and not isinstance(peft_config, PeftConfig):
        raise UsageError(f"`peft_config` must be a `peft.PeftConfig`; got {type(peft_config).__name__}.")
    model = source
    if isinstance(source, str | os.PathLike):
        name, where = os.fspath(source), _hub_options(options)
        if find_adapter_config_file(name, **where) is None:
            model = auto_class.from_pretrained(name, *model_args, **loading_options(options))
        else:
            adapter = PeftConfig.from_pretrained(name, **where)
            options = loading_options(options) | {"revision": adapter.revision, "subfolder": ""}
            base = auto_class.from_pretrained(adapter.base_model_name_or_path, *model_args, **options)
            _fit_vocabulary(base, name, where)
            model = PeftModel.from_pretrained(base, name, is_trainable=trainable, **where)
    if peft_config is None:
        return model
    if isinstance(model, PeftModel):
        warnings.warn(
            "`peft_config` is ignored: the model has an adapter already, which goes on training.", stacklevel=3
        )
        return model
    if getattr(model, "is_loaded_in_8bit", False) or getattr(model, "is_loaded_in_4bit", False):
        model = prepare_model_for_kbit_training(model, **kbit_options)
    return get_peft_model(model, peft_config)


def loading_options(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of 2024, as transformers takes them now."""
    options = dict(options)
    # Weights loaded as fp32 then. Now they would keep a checkpoint's bf16, which rounds away Adam's steps of 1e-5.
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype") or torch.float32
    bits = {name: options.pop(name) for name in list(options) if name.startswith(("load_in_", "bnb_4bit", "llm_int8"))}
    if bits.get("load_in_8bit") or bits.get("load_in_4bit"):
        if options.get("quantization_config") is not None:
            raise UsageError("Give `load_in_8bit` or `load_in_4bit`, or a `quantization_config`, but not both.")
        options["quantization_config"] = BitsAndBytesConfig(**bits)
    if options.get("quantization_config") is not None and options.get("device_map") is None:
        options["device_map"] = {"": PartialState().device if torch.accelerator.is_available() else "cpu"}
    return options


def load_head(head: nn.Module, name: str, options: dict[str, Any]) -> None:
    """Fill `head` from the model's files. If they hold none it stays as it is."""
    saved = {key.removeprefix(_HEAD): tensor for key, tensor in _read_head(name, _hub_options(options)).items()}
    if saved:
        with gathered(head.parameters(), writing=True):
            try:
                head.load_state_dict(saved)
            except RuntimeError as error:
                raise UsageError(f"The value head in {name} does not fit its model: {error}") from error


def save(model: Any, folder: Path, options: dict[str, Any]) -> None:
    options = dict(options)
    embeddings = model.is_peft_model and options.pop("save_embedding_layers", _embeddings_changed(model))
    state = options.pop("state_dict", None) or whole_state(model, trainable_only=model.is_peft_model and not embeddings)
    if ranks.index() != 0:
        return
    check_folder(model, folder)
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad and name in state)
    if broken := next((name for name in trained if not state[name].isfinite().all()), None):
        raise NonFiniteError(f"The weight {broken} is not finite, so the model is not saved.")
    options.pop("safe_serialization", None)  # transformers writes nothing else now
    # ZeRO-1 and -2 keep all weights in one buffer, which a view of it would take along into the file.
    head = {key: tensor.to("cpu", copy=True) for key, tensor in state.items() if key.startswith(_HEAD)}
    backbone = {key.removeprefix(_BACKBONE): tensor for key, tensor in state.items() if key not in head}
    if model.is_peft_model:
        model.pretrained_model.save_pretrained(folder, state_dict=backbone, save_embedding_layers=embeddings, **options)
        torch.save(head, folder / _ADAPTER_HEAD_FILE)
    else:
        model.pretrained_model.save_pretrained(folder, state_dict=backbone | head, **options)


def check_folder(model: Any, folder: Path) -> None:
    if folder.is_file():
        raise UsageError(f"Cannot save the model to {folder}, which is a file.")
    if model.is_peft_model and (folder / "config.json").exists() and (folder / _ADAPTER_HEAD_FILE).exists():
        raise UsageError(f"{folder} holds a full model, whose {_ADAPTER_HEAD_FILE} the value head would replace.")
    if not model.is_peft_model and (folder / "adapter_config.json").exists():
        raise UsageError(f"{folder} holds an adapter, which would be loaded in place of this full model.")


def cache_of(output: Any) -> Any:
    return output.get("cache", output.get("past_key_values"))


def _fit_vocabulary(base: Any, adapter: str, where: dict[str, Any]) -> None:
    """An adapter of a resized model holds the embeddings, which the base must have room for."""
    embeddings = base.get_input_embeddings()
    own = next(name for name, module in base.named_modules() if module is embeddings)
    if path := cached_file(adapter, "adapter_model.safetensors", **where, _raise_exceptions_for_missing_entries=False):
        with suppress(SafetensorError), safe_open(path, framework="pt") as file:  # PEFT reports a damaged file
            for key in {f"base_model.model.{own}{part}.weight" for part in ("", ".base_layer")} & set(file.keys()):
                if (size := file.get_slice(key).get_shape()[0]) != base.config.get_text_config().vocab_size:
                    base.resize_token_embeddings(size, mean_resizing=False)


def _embeddings_changed(model: Any) -> bool:
    """Whether the vocabulary was resized, so that the base model's embeddings no longer fit. PEFT would ask the Hub."""
    if base := model.pretrained_model.active_peft_config.base_model_name_or_path:
        with suppress(OSError):
            saved = type(model.config).from_pretrained(base, local_files_only=True)
            return saved.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return False


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if options.get(name) is not None}


def _read_head(name: str, where: dict[str, Any]) -> dict[str, Tensor]:
    def find(file: str) -> str | None:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(name, file, **where, **lenient)

    files = [_ADAPTER_HEAD_FILE] if find_adapter_config_file(name, **where) else _WEIGHT_FILES
    if (path := next(filter(None, map(find, files)), None)) is None:
        return {}
    if not path.endswith(".json"):
        return _head_in(path)
    index = json.loads(Path(path).read_bytes())["weight_map"]
    shards = filter(None, map(find, {file for key, file in index.items() if key.startswith(_HEAD)}))
    return {key: tensor for shard in shards for key, tensor in _head_in(shard).items()}


def _head_in(path: str) -> dict[str, Tensor]:
    try:
        if path.endswith(".safetensors"):
            with safe_open(path, framework="pt") as file:
                return {key: file.get_tensor(key) for key in file.keys() if key.startswith(_HEAD)}  # noqa: SIM118
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensor for key, tensor in state.items() if key.startswith(_HEAD)}
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError) as error:
        raise UsageError(
            f"Cannot read the value head from {path}: it is damaged, or holds more than tensors."
        ) from error
