"""The checksums of the files behind the names in a recipe: models, tokenizers, configs and streamed data."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ..checkpoints.integrity import shared_checksums
from ..distributed import ranks

Checksums = dict[str, dict[str, str]]

_BESIDE_WEIGHTS = (
    *("config.json", "*_config.json", "tokenizer*", "*.model", "vocab*", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template*", "additional_chat_templates/*"),
)


@dataclass(frozen=True)
class InputFiles:
    names: dict[str, str | None]  # of a file, a model's folder or a model on the Hub, with its revision
    streamed: list[Path] = field(default_factory=list)

    def checksums(self, *, loaded: bool) -> Checksums:
        """The checksums by name and file. Every rank must call.

        The cache has today's copy of a model on the Hub only once that is `loaded`, so until then it is left out.
        """
        groups = {str(path): {"": path} for path in self.streamed}
        for name, revision in self.names.items():
            groups |= dict(_files_of(name, revision, loaded))
        found = shared_checksums(path for files in groups.values() for path in files.values())
        own = {name: {f: found[path] for f, path in files.items() if path in found} for name, files in groups.items()}
        return ranks.broadcast(own)


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")])


def changed_files(before: Checksums, now: Checksums) -> Iterator[str]:
    """A line for each file that differs."""
    for name in sorted(before.keys() & now.keys()):
        old, new = before[name], now[name]
        # Of a model on the Hub, each machine has only the files that it has needed.
        for file in sorted(old.keys() | new.keys() if Path(name).exists() else old.keys() & new.keys()):
            if old.get(file) != new.get(file):
                yield f"{Path(name, file)}: {'is new' if file not in old else 'changed' if file in new else 'is gone'}"


def _files_of(name: str, revision: str | None, loaded: bool) -> Iterator[tuple[str, dict[str, Path]]]:
    folder: Path | None = None
    with suppress(OSError, ValueError):  # it may be no path at all, such as JSON or `module:function`
        if Path(name).is_file():
            yield name, {"": Path(name)}
            return
        folder = Path(name) if Path(name).is_dir() else _snapshot(name, revision) if loaded else None
    if folder is None:
        return
    paths = [*weight_files(folder), *(path for pattern in _BESIDE_WEIGHTS for path in folder.glob(pattern))]
    yield name, {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    with suppress(OSError, ValueError, KeyError, TypeError):
        adapter = json.loads((folder / "adapter_config.json").read_bytes())
        if (base := adapter["base_model_name_or_path"]) and base != name:
            yield from _files_of(base, adapter.get("revision"), loaded)


def _snapshot(name: str, revision: str | None) -> Path | None:
    files = ("config.json", "adapter_config.json", "tokenizer_config.json")
    cached = (try_to_load_from_cache(name, file, revision=revision) for file in files)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)
