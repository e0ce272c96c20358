"""Telling a file that was cut short from a whole one, without reading its tensors."""

import json
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open

_TORCH_FILES = (".pt", ".pth", ".bin")
_STATE_FILES = (*_TORCH_FILES, ".safetensors", ".distcp")
_UNREAD = "training_args.bin"  # no resume opens it


def state_files(folder: Path) -> Iterator[Path]:
    """The files in which the libraries keep weights, optimizers, schedules and random states."""
    return (path for path in sorted(folder.rglob("*")) if path.suffix in _STATE_FILES and path.name != _UNREAD)


def first_broken(folder: Path) -> str | None:
    """What is wrong with the first file of a checkpoint that would not load."""
    paths = (
        *state_files(folder),
        *folder.glob("*config.json"),
        *folder.glob("*.index.json"),
        folder / "trainer_state.json",
    )
    broken = next((path for path in paths if not is_whole(path)), None)
    if broken is None:
        return None
    return f"{broken.relative_to(folder)} is {'cut short or damaged' if broken.exists() else 'missing'}"


def is_whole(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, framework="pt"):  # which compares the header with the file's size
                pass
        elif path.suffix in _TORCH_FILES:
            with path.open("rb") as file:  # `torch.save` writes a zip archive, whose index comes last
                start = file.read(4)  # which is zeros where a machine lost power
                return zipfile.is_zipfile(file) if b"PK\3\4".startswith(start) else any(start)
    except (OSError, ValueError, SafetensorError):
        return False
    return True
