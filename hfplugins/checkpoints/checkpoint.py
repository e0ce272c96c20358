"""Plugin state on disk: `checkpoint-N/hfplugins/` holds safetensors files and a manifest that is written last.

From version 2 the manifest has a checksum of itself, of our tensors and of the trainer's.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from xxhash import xxh3_64_hexdigest

from ..distributed import ranks
from ..distributed.weights import Shards
from ..errors import UsageError, check_format_version
from .integrity import checksum, first_broken, first_changed, flush, shared_checksums, state_files
from .listing import list_checkpoints

FORMAT_VERSION = 2
_FOLDER = "hfplugins"
_MANIFEST = "manifest.json"
_MALFORMED = (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError)


@dataclass
class PluginState:
    """What one plugin keeps on one rank."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Shards] = field(default_factory=dict)
    tables: dict[str, Shards] = field(default_factory=dict)  # the same on every rank, and each in a file of its own


def write_state(checkpoint: Path, states: dict[str, PluginState], layout: str, node_leader: bool) -> dict[str, Any]:
    """Write every rank's tensors and return the manifest, which `mark_complete` writes when all else is saved.

    Where the weights are replicated so is the state, and only `node_leader` ranks write it.
    """
    folder = checkpoint / _FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    if node_leader:
        (folder / _MANIFEST).unlink(missing_ok=True)
    ranks.barrier()
    tensors = {
        f"{plugin}/{kept}/{parameter}": shard.contiguous()
        for plugin, state in states.items()
        for kept, shards in state.tensors.items()
        for parameter, shard in shards.items()
    }
    files, metadata = {}, {"format_version": str(FORMAT_VERSION)}
    for plugin, state in states.items() if node_leader else ():
        for name, table in state.tables.items():
            save_file(table, folder / f"{plugin}-{name}.safetensors", metadata=metadata)
    if tensors and (node_leader or layout != "replicated"):
        path = folder / _tensor_file(layout)
        save_file(tensors, path, metadata=metadata)
        files[path.name] = path.stat().st_size
    gathered = ranks.gather((files, {name: state.values for name, state in states.items()}))
    return {
        "format_version": FORMAT_VERSION,
        "ranks": ranks.world_size(),
        "layout": layout,
        "files": {name: size for files, _ in gathered for name, size in files.items()},
        "plugins": {
            name: {
                "values": [values[name] for _, values in gathered],
                "tensors": {kept: list(shards) for kept, shards in state.tensors.items()},
                "tables": list(state.tables),
            }
            for name, state in states.items()
        },
    }


def with_checksums(checkpoint: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """Share the reading of what is saved so far, which `mark_complete` would do alone. Every rank must call."""
    found = shared_checksums(state_files(checkpoint))
    return manifest | {"checksums": {path.relative_to(checkpoint).as_posix(): value for path, value in found.items()}}


def mark_complete(checkpoint: Path, manifest: dict[str, Any]) -> None:
    """Flush the checkpoint to the disk and write its manifest. Only then may an older one be deleted."""
    flush(checkpoint, checkpoint.rglob("*"))
    names = (path.relative_to(checkpoint).as_posix() for path in state_files(checkpoint))
    known = manifest.get("checksums", {})
    content = manifest | {"checksums": {name: known.get(name) or checksum(checkpoint / name) for name in names}}
    write_json(checkpoint / _FOLDER / _MANIFEST, content | {"checksum": _own_checksum(content)})


def was_begun(checkpoint: Path) -> bool:
    """Whether it was saved by this package, and not by a stock trainer alone."""
    return (checkpoint / _FOLDER).is_dir()


def was_completed(checkpoint: Path) -> bool:
    return (checkpoint / _FOLDER / _MANIFEST).exists()


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write all of the file or none of it."""
    partial = path.with_suffix(".partial")
    try:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
        flush(path.parent, [partial])
        partial.replace(path)
        flush(path.parent, [])
    finally:
        partial.unlink(missing_ok=True)


def write_result(path: Path, content: dict[str, Any], *, writes: bool) -> Path:
    """Every rank must call, and all raise if one that `writes` cannot."""
    with ranks.failing_together():
        if writes:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, content)
    return path


def defect(checkpoint: Path) -> str | None:
    """Why this rank cannot resume from the checkpoint, or None. Every rank must call."""
    reason = _evident_defect(checkpoint)
    expected = {} if reason else _read_manifest(checkpoint).get("checksums", {})
    changed = first_changed(checkpoint, expected)
    return reason or changed or unreadable(checkpoint, but=expected)


def unreadable(checkpoint: Path, but: Collection[str] = ()) -> str | None:
    """What is wrong with the first file that would not load, of those that have no checksum."""
    unchecked = (path for path in state_files(checkpoint) if path.relative_to(checkpoint).as_posix() not in but)
    texts = (*checkpoint.glob("*config.json"), *checkpoint.glob("*.index.json"), checkpoint / "trainer_state.json")
    return first_broken(checkpoint, (*texts, *unchecked))


def require_intact_model(checkpoint: Path) -> None:
    """Raise on every rank if the checkpoint's weights have been damaged since it was saved."""
    expected = read_intact(checkpoint).get("checksums", {})
    changed = first_changed(checkpoint, {name: value for name, value in expected.items() if "model" in name})
    if reason := ranks.first(changed):
        raise UsageError(f"Cannot load the weights of {checkpoint}: {reason}.")


def newest_complete(output_dir: Path, find_defect: Callable[[Path], str | None] = defect) -> Path | None:
    """The newest checkpoint that every rank can resume from. The user hears why any newer one is not."""
    for name in ranks.broadcast([path.name for path in list_checkpoints(output_dir)]):
        if (reason := ranks.first(find_defect(output_dir / name))) is None:
            return output_dir / name
        ranks.report(f"Passing over {output_dir / name}: {reason}.")
    return None


def require_complete(checkpoint: Path) -> None:
    """Raise on every rank if any cannot resume from the checkpoint."""
    if reason := ranks.first(defect(checkpoint)):
        good = newest_complete(checkpoint.parent)
        way_out = (
            f"The last complete checkpoint is {good}; resume from that."
            if good
            else "There is no complete checkpoint beside it. To start from its weights, load it as the model."
        )
        raise UsageError(f"Cannot resume from {checkpoint}: {reason}. {way_out}")


def read_state(checkpoint: Path, plugins: list[str]) -> tuple[str, dict[str, PluginState]]:
    """The layout that the checkpoint was saved under, and this rank's state of each plugin."""
    require_complete(checkpoint)
    manifest = _read_manifest(checkpoint)
    if manifest["ranks"] != ranks.world_size():
        raise UsageError(
            f"{checkpoint} was saved by {manifest['ranks']} process(es) and this run has {ranks.world_size()}. "
            "Resume with the same number."
        )
    if sorted(manifest["plugins"]) != sorted(plugins):
        raise UsageError(
            f"{checkpoint} was saved with the plugins {list(manifest['plugins'])} and this run has {plugins}. "
            "Resume with the same ones, or load the checkpoint as the model to start a new run from it."
        )
    states = {name: PluginState(saved["values"][ranks.rank()]) for name, saved in manifest["plugins"].items()}
    for plugin, saved in manifest["plugins"].items():
        for name in saved.get("tables", ()):
            states[plugin].tables[name] = load((checkpoint / _FOLDER / f"{plugin}-{name}.safetensors").read_bytes())
    if manifest["files"]:
        path = checkpoint / _FOLDER / _tensor_file(manifest["layout"])
        try:
            with safe_open(path, framework="pt") as file:
                for name, saved in manifest["plugins"].items():
                    for kept, parameters in saved["tensors"].items():
                        states[name].tensors[kept] = {p: file.get_tensor(f"{name}/{kept}/{p}") for p in parameters}
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged ({error}). Resume from an earlier checkpoint.") from error
    return manifest["layout"], states


def read_intact(checkpoint: Path) -> dict[str, Any]:
    """The manifest, or nothing if there is none to trust. `defect` says why."""
    return {} if _evident_defect(checkpoint) else _read_manifest(checkpoint)


def _read_manifest(checkpoint: Path) -> dict[str, Any]:
    manifest = json.loads((checkpoint / _FOLDER / _MANIFEST).read_text(encoding="utf-8"))
    check_format_version(checkpoint, manifest["format_version"], FORMAT_VERSION)
    return manifest


def _evident_defect(checkpoint: Path) -> str | None:
    """What shows without reading tensors. Other ranks' files may be on other disks."""
    folder = checkpoint / _FOLDER
    if not checkpoint.is_dir():
        return "there is no such folder"
    if not folder.is_dir():
        return "it holds no plugin state (it was saved without plugins, or with `save_only_model`)"
    try:
        manifest = _read_manifest(checkpoint)
        if manifest["format_version"] > 1 and manifest.pop("checksum") != _own_checksum(manifest):
            return f"{_FOLDER}/{_MANIFEST} is damaged: its checksum is wrong"
        name = _tensor_file(manifest["layout"])
        expected = manifest["files"].get(name)
        gone = [file for file in manifest.get("trainer_files", ()) if not (checkpoint / file).exists()]  # version 1
    except FileNotFoundError:
        return f"its save did not finish ({_FOLDER}/{_MANIFEST} is missing)"
    except _MALFORMED:
        return f"{_FOLDER}/{_MANIFEST} is damaged"
    if expected is not None and not (folder / name).is_file():
        return f"{_FOLDER}/{name} is missing"
    if expected is not None and (size := (folder / name).stat().st_size) != expected:
        return f"{_FOLDER}/{name} has {size} bytes, not {expected}"
    return f"{gone[0]} is missing" if gone else None


def _own_checksum(manifest: dict[str, Any]) -> str:
    """Of the values as they are read back, so that a file's line ends and the type of a key do not count."""
    return xxh3_64_hexdigest(json.dumps(json.loads(json.dumps(manifest)), sort_keys=True).encode())


def _tensor_file(layout: str) -> str:
    return "state.safetensors" if layout == "replicated" else f"state-rank{ranks.rank()}.safetensors"
