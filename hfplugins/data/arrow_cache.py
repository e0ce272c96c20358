"""Large data files as Arrow files in the cache of `datasets`, which all processes map from disk."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from uuid import uuid4

import datasets
import pyarrow as pa
from datasets import Dataset
from datasets.utils.filelock import FileLock

from .. import __version__
from ..checkpoints.integrity import checksum
from ..errors import UsageError
from ..messages import explained
from .text import readable

_FORMAT_VERSION = 1

Convert = Callable[[list[str]], Iterable[pa.Table]]  # it adds its notices to the list before its first table


def cached(paths: Sequence[Path], options: str, convert: Convert) -> tuple[Dataset, list[str]]:
    """The rows and the notices. A file is known by its bytes, since an edit need not change its size or its time."""
    before = list(map(_stamp, paths))
    key = hashlib.sha256(repr((__version__, options, [(str(p), _hash(p)) for p in paths])).encode()).hexdigest()[:32]
    folder = Path(datasets.config.HF_DATASETS_CACHE, "hfplugins", key)
    rows, notes = folder / "rows.arrow", folder / "notes.json"
    with explained(f"Cannot keep the rows of {paths[0]} in {folder.parent} (set by HF_DATASETS_CACHE)", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # one process converts, and the others wait
            if (said := _notices_if_whole(rows, notes)) is None:
                said = []
                # A name of its own, as not every disk that nodes share carries locks between them.
                draft = folder / f"{uuid4().hex}.incomplete"
                try:
                    _write(draft, convert(said))
                    if changed := [path for path, stamp in zip(paths, before, strict=True) if _stamp(path) != stamp]:
                        raise UsageError(f"{changed[0]} changed while it was read. Try again when it is written.")
                    content = {"format_version": _FORMAT_VERSION, "checksum": checksum(draft), "notices": said}
                    draft.replace(rows)
                    draft.write_text(json.dumps(content))
                    draft.replace(notes)
                finally:
                    draft.unlink(missing_ok=True)
        return Dataset.from_file(str(rows)), said


def _notices_if_whole(rows: Path, notes: Path) -> list[str] | None:
    """None if there is no copy, or a damaged one, which is then made again."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        content = json.loads(notes.read_bytes())
        if content["format_version"] == _FORMAT_VERSION and content["checksum"] == checksum(rows):
            return content["notices"]
    return None


def _write(path: Path, tables: Iterable[pa.Table]) -> None:
    tables = iter(tables)
    first = next(tables)
    with path.open("wb") as file:
        with pa.ipc.new_stream(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        file.flush()
        os.fsync(file.fileno())


def _hash(path: Path) -> str:
    with readable(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
