"""The model of a recipe: a name for TRL to load, or an earlier run's adapter, loaded to go on training."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig, TrainingArguments, set_seed
from transformers.utils import cached_file, find_adapter_config_file
from trl import ModelConfig, get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from ..distributed import ranks
from ..errors import UsageError
from ..messages import explained

# A recipe's key for each field of `LoraConfig` that is fixed once an adapter exists.
_ADAPTER_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
    "use_rslora": "use_rslora",
    "use_dora": "use_dora",
}


def model_arguments(
    model: ModelConfig, args: TrainingArguments, given: Mapping[str, Any], hub: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments that give a TRL trainer its model. `given` holds the keys that the user set."""
    name = model.model_name_or_path
    loading = {"attn_implementation": model.attn_implementation, "dtype": model.dtype, **hub}
    loading |= args.model_init_kwargs or {}
    adapter = find_adapter(name, hub)
    if adapter is None:
        args.model_init_kwargs = loading
        return {
            "model": name,
            "quantization_config": get_quantization_config(model),
            "peft_config": get_peft_config(model),
        }
    reconcile(adapter, model, given)
    args.model_init_kwargs = None
    ranks.report(f"{name} is an adapter of {adapter.base_model_name_or_path}. That adapter goes on training.")
    with explained(f"Cannot load the adapter `{name}` on `{adapter.base_model_name_or_path}`", OSError):
        return _load_adapter(adapter, model, args, loading)


def find_adapter(name: str, options: Mapping[str, Any]) -> PeftConfig | None:
    """The adapter's config if `name` is one, and None if it is a model. `options` say which revision, and its trust."""
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"Cannot load the model {name}, which is not a folder.")
    where = "" if Path(name).is_dir() else ", which is no folder here, from the Hub"
    with explained(f"Cannot load the model `{name}`{where}", OSError, ValueError):
        if find_adapter_config_file(name, revision=options["revision"]) is not None:
            return PeftConfig.from_pretrained(name, revision=options["revision"])
        AutoConfig.from_pretrained(name, **options)
    return None


def find_base(name: str, hub: Mapping[str, Any]) -> tuple[PeftConfig | None, PreTrainedConfig]:
    """The adapter's config if `name` is one, and that of the model under it."""
    if adapter := find_adapter(name, hub):
        name, hub = adapter.base_model_name_or_path, {**hub, "revision": adapter.revision}
    with explained(f"Cannot load the model `{name}`", OSError, ValueError):
        return adapter, AutoConfig.from_pretrained(name, **hub)


def loading_options(model: ModelConfig, hub: Mapping[str, Any]) -> dict[str, Any]:
    options = {"dtype": model.dtype, "attn_implementation": model.attn_implementation, **hub}
    return options | ({"quantization_config": config} if (config := get_quantization_config(model)) else {})


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])


def fingerprint(name: str) -> str:
    """What version 1 of a run's record knows a local model by: a hash of 256 pages spread over each weight file."""
    if not (files := weight_files(Path(name))):
        return "not local"
    sha = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(4096, size // 256)):
                file.seek(offset)
                sha.update(file.read(4096))
    return f"sha256 {sha.hexdigest()[:16]}"


def reconcile(adapter: PeftConfig, model: ModelConfig, given: Mapping[str, Any]) -> None:
    """Refuse keys that describe anything but this adapter, since they would have no effect."""
    name = model.model_name_or_path
    merge = "merge it into its base model first (PEFT's `merge_and_unload`)"
    if given.get("use_peft") is False:
        raise UsageError(
            f"`use_peft` is false, but {name} is an adapter. To go on training it, remove `use_peft`. "
            f"To train all weights, {merge}."
        )
    if not isinstance(adapter, LoraConfig):
        raise UsageError(f"{name} is a {type(adapter).__name__} adapter, and only LoRA can go on training.")
    for key in _ADAPTER_KEYS.keys() & given.keys():
        wanted, saved = getattr(model, key), getattr(adapter, _ADAPTER_KEYS[key])
        if isinstance(saved, set | list):
            if wanted is None or wanted == "all-linear":
                continue  # PEFT saved the names that these stood for, which takes the model to tell
            wanted, saved = sorted(wanted) if isinstance(wanted, list) else wanted, sorted(saved)
        if wanted != saved:
            raise UsageError(
                f"`{key}` is {wanted}, but the adapter in {name}, which would go on training, has {saved}. "
                f"Remove `{key}`, or to start a new adapter, {merge}."
            )
    if "lora_dropout" in given:
        adapter.lora_dropout = model.lora_dropout


def _load_adapter(
    adapter: PeftConfig, model: ModelConfig, args: TrainingArguments, loading: dict[str, Any]
) -> dict[str, Any]:
    name, revision = model.model_name_or_path, loading["revision"]
    loading = {**loading, "revision": adapter.revision}
    if quantization := get_quantization_config(model):
        loading["quantization_config"] = quantization
    if args.world_size > 1 or args.deepspeed_plugin is not None:
        loading["device_map"] = None
    set_seed(args.seed)
    base = create_model_from_path(adapter.base_model_name_or_path, **loading)
    processor = None  # then TRL takes the base model's
    if cached_file(name, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False):
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=args.trust_remote_code)
        vocabulary = len(getattr(processor, "tokenizer", processor))
        if vocabulary > base.config.get_text_config().vocab_size:  # a cloned chat template added tokens
            base.resize_token_embeddings(vocabulary)
    zero3 = args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3
    loaded = PeftModel.from_pretrained(
        base,
        name,
        config=adapter,
        revision=revision,
        is_trainable=True,
        autocast_adapter_dtype=bool(quantization) or not zero3,  # ZeRO-3 gathers weights of one dtype together
    )
    return {"model": loaded, "processing_class": processor}
