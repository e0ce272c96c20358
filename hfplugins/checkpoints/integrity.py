"""Telling a damaged file from a whole one: by its checksum, or where none was kept, by what its format allows."""

import errno
import json
import os
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64

from ..distributed import ranks

_TORCH_FILES = (".pt", ".pth", ".bin")
_STATE_FILES = (*_TORCH_FILES, ".safetensors", ".distcp")
_INDEXES = ("latest", ".metadata")  # DeepSpeed's and FSDP's
_UNREAD = "training_args.bin"  # no resume opens it
_COARSEST_CLOCK = 2  # seconds, of a file system
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)  # as some mounted stores answer


def state_files(folder: Path) -> Iterator[Path]:
    """The files of weights, optimizers, schedules and random states. A hidden folder holds only an unfinished save."""
    paths = (path for path in sorted(folder.rglob("*")) if path.suffix in _STATE_FILES or path.name in _INDEXES)
    own = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts[:-1]))
    return (path for path in own if path.name != _UNREAD and path.is_file())


def checksum(path: Path) -> str:
    """XXH3 of all the file's bytes, which is faster than a disk. A file that has not changed is read once."""
    status = path.stat()
    is_fresh = time.time() - status.st_ctime < _COARSEST_CLOCK  # then another write might not change its times
    read = _checksum.__wrapped__ if is_fresh else _checksum
    return read(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def shared_checksums(paths: Iterable[Path]) -> dict[Path, str]:
    """The checksum of each file that can be read. Every rank must call: those that see one file read it only once."""
    own: dict[tuple[int, int, str], Path] = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            own[status.st_size, status.st_mtime_ns, str(path)] = path  # a copy on another disk has another time
    viewers = defaultdict(list)
    for rank, keys in enumerate(ranks.gather(list(own))):
        for key in keys:
            viewers[key].append(rank)
    read = {}
    for turn, key in enumerate(sorted(viewers)):
        if viewers[key][turn % len(viewers[key])] == ranks.rank():
            with suppress(OSError):
                read[key] = checksum(own[key])
    return {own[key]: value for key, value in ranks.merge(read).items() if key in own}


def first_changed(folder: Path, expected: Mapping[str, str]) -> str | None:
    """What is wrong with the first file that lacks its `expected` checksum. Every rank must call."""
    found = shared_checksums(folder / name for name in expected)
    for name, value in expected.items():
        if found.get(folder / name) != value:
            return f"{name} is {'damaged: its checksum is wrong' if (folder / name).exists() else 'missing'}"
    return None


def first_broken(folder: Path, paths: Iterable[Path]) -> str | None:
    """What is wrong with the first of these files that would not load. For those without a checksum."""
    broken = next((path for path in paths if not is_intact(path)), None)
    if broken is None:
        return None
    return f"{broken.relative_to(folder)} is {'cut short or damaged' if broken.exists() else 'missing'}"


def is_intact(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            with safe_open(path, framework="pt"):  # which compares the header with the file's size
                pass
        elif path.suffix in _TORCH_FILES:
            return _is_intact_archive(path)
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile, EOFError, RuntimeError):
        return False
    return True


def flush(folder: Path, paths: Iterable[Path]) -> None:
    """Have these files of the folder, and their names, outlast a loss of power."""
    files = [path for path in paths if path.is_file()]
    for path in files:
        _sync(path)
    for parent in {folder, folder.absolute().parent, *(path.parent for path in files)}:
        _sync(parent)


@lru_cache(maxsize=4096)
def _checksum(path: Path, *stamp: int) -> str:
    kind: Any = xxh3_64
    with path.open("rb") as file:
        return file_digest(file, kind).hexdigest()


def _is_intact_archive(path: Path) -> bool:
    """`torch.save` writes a zip archive with a CRC for each tensor, which `torch.load` does not compare."""
    with path.open("rb") as file:
        start = file.read(4)  # which is zeros where a machine lost power
        if not b"PK\3\4".startswith(start):
            return any(start)
        with zipfile.ZipFile(file) as archive:
            has_crcs = any(member.CRC for member in archive.infolist())  # a user can turn them off
            return not has_crcs or archive.testzip() is None


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    except (PermissionError, FileNotFoundError):  # Windows opens no folder
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)
