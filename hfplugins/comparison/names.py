"""What a model's name stands for, and the mistakes in it that show without loading weights."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import metadata_load
from peft import PeftConfig

from ..checkpoints.integrity import checksum
from ..checkpoints.listing import list_checkpoints
from ..errors import UsageError
from ..lm.loading import (
    ADAPTER_FILES,
    WEIGHT_FILES,
    SavedWeights,
    find_adapter,
    find_file,
    holds_full_model,
    load_config,
    model_class,
)
from ..messages import explained, notify

_LORA_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_SWIFT_RUN = re.compile(r"v(\d+)-\d{8}-\d{6}")


@dataclass(frozen=True)
class Weights:
    """A model or an adapter, on the Hub or in a folder."""

    name: str
    role: str
    options: Mapping[str, Any] = field(default_factory=dict)  # of `from_pretrained`

    @cached_property
    def adapter(self) -> PeftConfig | None:
        return None if holds_full_model(self.name) else find_adapter(self.name, role=self.role, **self.options)

    @property
    def run(self) -> str | None:
        """The folder that a checkpoint is in."""
        path = Path(self.name).absolute()
        return str(path.parent) if path in list_checkpoints(path.parent) else None

    @property
    def revision(self) -> str | None:
        """The Hub's commit."""
        file = find_file(self.name, "adapter_config.json" if self.adapter else "config.json", **self.options)
        return Path(file).parent.name if file and not os.path.isdir(self.name) else None

    @cached_property
    def checksums(self) -> list[str]:
        """Of its own files of weights, which are downloaded if need be."""
        saved = SavedWeights(self.name, ADAPTER_FILES if self.adapter else WEIGHT_FILES, **self.options)
        if not saved:
            raise UsageError(f"The {self.role} `{self.name}` has no file of weights.")
        beside = Path(self.name).glob("adapter_*") if holds_full_model(self.name) else ()
        return [checksum(path) for path in (*saved.paths(), *sorted(beside))]

    def at(self, name: str, role: str, revision: str | None) -> "Weights":
        return Weights(name, role, {**self.options, "revision": revision})

    def under(self) -> "Weights":
        """The model that an adapter names as its base."""
        assert self.adapter is not None
        if not self.adapter.base_model_name_or_path:
            raise UsageError(f"The adapter `{self.name}` does not name its base model. Give that too.")
        return self.at(self.adapter.base_model_name_or_path, f"base model of `{self.name}`,", self.adapter.revision)


def find_weights(given: str, role: str, options: Mapping[str, Any]) -> Weights:
    """`given` may be `name@revision`. A run that saved no final model stands for its newest checkpoint."""
    path = Path(given).expanduser()
    if path.is_file():
        raise UsageError(f"The {role} {given} is a file. Give the folder that `save_pretrained` wrote.")
    if not path.is_dir():
        if given.startswith((".", "/", "~")) or given.count("/") > 1 or ("/" in given and path.parent.is_dir()):
            with suppress(UsageError):  # a folder here may share its name with an owner on the Hub
                load_config(given, **options)
                return Weights(given, role, options)
            raise UsageError(f"The {role} {given} is not a folder (the working directory is {Path.cwd()}).")
        name, _, revision = given.partition("@")
        return Weights(name, role, {**options, "revision": revision or None})
    versions = {int(found[1]): each for each in path.iterdir() if (found := _SWIFT_RUN.fullmatch(each.name))}
    if versions and not _has_weights(path):
        path = versions[max(versions)]
        notify(f"{given} holds runs of ms-swift, so the newest, {path.name}, is compared.")
    for folder in (path, *list_checkpoints(path)):
        if _has_weights(folder):
            if folder != path:
                notify(f"{path} has no final model, so its newest checkpoint, {folder.name}, is compared.")
            return Weights(str(folder), role, options)
    sharded = any(path.glob("**/global_step*")) or any(path.glob("**/*.distcp"))
    advice = " Merge its shards first, with `zero_to_fp32.py` or `accelerate merge-weights`." * sharded
    raise UsageError(f"The {role} {given} holds no weights, adapter or checkpoint with them.{advice}")


def _has_weights(folder: Path) -> bool:
    return any((folder / file).is_file() for file in (*ADAPTER_FILES, *WEIGHT_FILES))


def starting_model(tuned: Weights) -> Weights:
    """What was fine-tuned: by a recipe's record, the adapter's config, or the model card that a trainer wrote."""
    folders = [Path(folder) for folder in (tuned.name, tuned.run) if folder]
    for folder in folders:
        with suppress(OSError, ValueError, KeyError, TypeError):
            settings = json.loads((folder / "hfplugins-run.json").read_bytes())["settings"]
            name, revision = settings["model_name_or_path"], settings.get("model_revision")
            break
    else:
        if tuned.adapter:
            return _as_base(tuned.under())
        name, revision = next(filter(None, map(_card_base, folders)), None), None
    if not isinstance(name, str):
        raise UsageError(f"`{tuned.name}` does not say which model it was fine-tuned from. Give that as the base.")
    return _as_base(tuned.at(name, f"base model of `{tuned.name}`,", revision))


def _as_base(named: Weights) -> Weights:
    found = find_weights(named.name, named.role, named.options)
    return replace(found, role="base model", options=named.options)


def check_adapter(adapter: Weights, base: Weights) -> None:
    """Refuse an adapter that was trained on other weights, or whose layers the base lacks, which PEFT would skip."""
    assert adapter.adapter is not None
    recorded = adapter.adapter.base_model_name_or_path
    if recorded and recorded != base.name and not _is_copy(adapter.under(), base):
        raise UsageError(
            f"`{adapter.name}` is an adapter of `{recorded}`, and not of `{base.name}`. Leave the base out to compare "
            "it with its own. If the two are one model, correct `base_model_name_or_path` in its adapter_config.json."
        )
    config = load_config(base.name, role=base.role, **base.options)
    with torch.device("meta"), explained(f"`{base.name}` is no model that generates text", ValueError):
        trusts = bool(base.options.get("trust_remote_code"))
        layers = dict(adapted_class(adapter, base).from_config(config, trust_remote_code=trusts).named_modules())
    saved = SavedWeights(adapter.name, ADAPTER_FILES, **adapter.options)
    by_ending = defaultdict(list)
    for name, layer in layers.items():
        by_ending[_ending(name)].append(layer)
    for match in filter(None, map(_LORA_WEIGHT.fullmatch, saved)):
        # Experts may be saved as layers and loaded as one tensor, and new tokens lengthen the head.
        if ".experts" in match[1] or match[1].endswith("lm_head"):
            continue
        alike, is_input = by_ending[_ending(match[1].replace(".base_layer", ""))], match[2] == "A"
        sizes = {getattr(layer, "in_features" if is_input else "out_features", None) for layer in alike}
        if sizes.isdisjoint((None, saved.shape(match[0])[is_input])):
            problem = "has that in another size" if alike else "has no such layer"
            raise UsageError(
                f"`{adapter.name}` adapts `{match[1]}`, and `{base.name}` {problem}. It is of another base."
            )


def adapted_class(adapter: Weights, base: Weights) -> Any:
    """The auto class of the model under an adapter."""
    saved = SavedWeights(adapter.name, ADAPTER_FILES, **adapter.options)
    return model_class(base.name, role=base.role, adapter=saved, **base.options)


def _ending(layer: str) -> str:
    """From the block's number on. What comes before has been renamed between releases of transformers."""
    return found[0] if (found := re.search(r"\.\d+\..*", layer)) else layer.rpartition(".")[2]


def _is_copy(recorded: Weights, base: Weights) -> bool:
    """By the weights if they are on this machine, and otherwise by the last part of the name, as after a move."""
    with suppress(UsageError, OSError):
        return replace(recorded, options={**recorded.options, "local_files_only": True}).checksums == base.checksums
    return Path(recorded.name).name.casefold() == Path(base.name).name.casefold()


def _card_base(folder: Path) -> Any:
    with suppress(OSError, ValueError):
        return (metadata_load(folder / "README.md") or {}).get("base_model")
    return None
