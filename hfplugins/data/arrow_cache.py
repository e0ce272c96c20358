"""Large data files as Arrow files in the cache of `datasets`, which all processes map from disk."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from uuid import uuid4

import datasets
import pyarrow as pa
from datasets import Dataset
from datasets.fingerprint import Hasher
from datasets.utils.filelock import FileLock

from .. import __version__
from ..checkpoints.integrity import checksum
from ..errors import UsageError
from ..messages import explained


def cached(paths: Sequence[Path], options: str, tables: Iterator[pa.Table]) -> Dataset:
    """The rows of `tables`, which are read only if there is no whole copy for these bytes and options."""
    root = Path(datasets.config.HF_DATASETS_CACHE, "hfplugins")
    with explained(f"Cannot copy the rows of {paths[0]} to {root} (set by HF_DATASETS_CACHE)", OSError):
        checksums = list(map(checksum, paths))
        folder = root / Hasher.hash(repr((__version__, datasets.__version__, options, paths, checksums)))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):  # one process converts, and the others wait
            if (copy := next((each for each in folder.glob("rows-*.arrow") if _name(each) == each.name), None)) is None:
                draft = folder / f"{uuid4().hex}.incomplete"  # not every disk that nodes share carries locks
                try:
                    first = next(tables)
                    with pa.OSFile(str(draft), "wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
                        for table in chain([first], tables):
                            writer.write_table(table)
                    if checksums != list(map(checksum, paths)):
                        raise UsageError(f"{paths[0]} changed while it was read. Try again when it is written.")
                    copy = draft.replace(folder / _name(draft))
                finally:
                    draft.unlink(missing_ok=True)
        return Dataset.from_file(str(copy))


def _name(copy: Path) -> str:
    """A copy is named by its checksum, so a damaged one is made again."""
    return f"rows-{checksum(copy)}.arrow"
