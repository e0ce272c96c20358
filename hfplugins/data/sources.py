"""Finding a dataset by its name: a file, a folder or a Hub repository."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from datasets import Dataset, DatasetDict, IterableDataset, load_dataset, load_dataset_builder, load_from_disk
from datasets.exceptions import DatasetGenerationError, DatasetsError
from xxhash import xxh3_64_hexdigest

from ..checkpoints.digests import column_digests
from ..errors import UsageError
from ..messages import explained, listed, suggest
from .columns import Columns
from .files import SUFFIXES, read_files

Rows: TypeAlias = Dataset | IterableDataset

LOAD_ERRORS = (OSError, ValueError, DatasetsError)
_FILE_LOADERS = ("json", "csv", "parquet")


@dataclass
class Source:
    """A side dataset that is more than a name."""

    path: str = ""
    name: str | None = None  # of a Hub dataset's config
    split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None  # in place of the recipe's `dataset_encoding`


@dataclass(frozen=True)
class Digest:
    """A dataset's fingerprint, as a run's record holds it."""

    text: str
    rows: Rows = field(compare=False)  # for a record whose digest is of an older kind

    def __str__(self) -> str:
        return self.text


class _Splits(UserDict[str, Any]):
    """Each is read when it is first asked for, so one that the run does not use costs nothing and may hold anything."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Rows]) -> None:
        super().__init__({name: cache(partial(read, name)) for name in names})

    def __getitem__(self, name: str) -> Rows:
        return self.data[name]()


def read_dataset(source: str | Mapping[str, Any], encoding: str | None = None, **kinds: Any) -> Dataset:
    """The `train` split or the only one. A mapping has the fields of `Source`, and `kinds` are those of `Columns`."""
    given = Source(source) if isinstance(source, str) else Source(**source)
    if not isinstance(source, str) and not given.path:
        raise UsageError(f"A dataset needs a `path`; got {listed(source) or 'nothing'}.")
    path, columns = given.path, Columns(given.columns, **kinds)
    splits = read_splits(path, given.name, columns, encoding=given.encoding or encoding)
    if given.split is None and len(splits) > 1 and "train" not in splits:
        raise UsageError(f"{path} has no split `train`; it has {listed(splits)}. Write `{{path: {path}, split: ...}}`.")
    return split_of(splits, given.split or (next(iter(splits)) if len(splits) == 1 else "train"), path)


def read_splits(
    source: str, config: str | None, columns: Columns, streaming: bool = False, encoding: str | None = None
) -> Mapping[str, Rows]:
    """A dataset's splits. A file has one, `train`."""
    if (splits := read_local(source, columns, streaming, encoding, name=config)) is not None:
        return _Splits(splits, lambda name: splits[name].to_iterable_dataset()) if streaming else splits
    found = load(source, name=config, streaming=streaming)
    return _Splits(found, lambda name: renamed(source, found[name], columns))


def read_local(
    source: str, columns: Columns, streaming: bool, encoding: str | None, **options: Any
) -> Mapping[str, Dataset] | None:
    """None if it is for `load`: a Hub name, or files of a kind that only `datasets` reads. `options` are for that."""
    if not source.strip():
        raise UsageError("A dataset's name is empty. Give a file, a folder or a Hub name.")
    with explained(f"Cannot read {source:.200}", OSError, RuntimeError):
        path = Path(source).expanduser()
        is_file = path.is_file()
    if is_file:
        return {"train": read_files([path], columns, encoding)}
    if _is_saved(path):
        with explained(f"Cannot load {source}", *LOAD_ERRORS):
            saved = load_from_disk(str(path))
        splits = saved if isinstance(saved, DatasetDict) else {"train": saved}
        return _Splits(splits, lambda name: renamed(source, splits[name], columns))
    if source in _FILE_LOADERS and (options.get("data_files") or options.get("data_dir")):
        return _read_found_files(source, columns, streaming, encoding, options)
    if path.is_dir():
        return _read_found_files(str(path), columns, streaming, encoding, options)
    if path.suffix.lower() in SUFFIXES or source.startswith((".", "/", "~")) or len(path.parts) > 2:
        beside = [str(other) for other in path.parent.glob("*") if other.suffix.lower() in SUFFIXES]
        raise UsageError(f"{source} does not exist (the working directory is {Path.cwd()}).{suggest(source, beside)}")
    return None


def load(source: str, **options: Any) -> Any:
    is_local = source in _FILE_LOADERS or Path(source).expanduser().exists()
    try:
        return load_dataset(str(Path(source).expanduser()) if source.startswith("~") else source, **options)
    except LOAD_ERRORS as error:
        what = f"Cannot load {source}" if is_local else f"`{source}` is no file or folder, and the Hub did not give it"
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) and error.__cause__ else error
        raise UsageError(f"{what}: {cause}") from error


def renamed(source: str, rows: Rows, columns: Columns) -> Rows:
    """Only the columns that the recipe names, so that a dataset which TRL reads is read alike."""
    if rows.column_names is None and not columns.mapping:
        return rows
    own = rows.column_names or list(next(iter(rows), ()))
    columns.require_mapped(source, own)
    with explained(source, UsageError):
        names = columns.rename(own, known_too=False)
    if dropped := [column for column in own if column not in names]:
        rows = rows.remove_columns(dropped)
    changed = {column: name for column, name in names.items() if column != name}
    return rows.rename_columns(changed) if changed else rows


def split_of(splits: Mapping[str, Rows], name: str, source: str) -> Rows:
    if name not in splits:
        raise UsageError(f"{source} has no split `{name}`; it has {listed(splits)}.")
    if isinstance(splits[name], Dataset) and len(splits[name]) == 0:
        raise UsageError(f"The `{name}` split of {source} has no rows.")
    return splits[name]


def summary(name: str, rows: Rows) -> str:
    size = f"{len(rows)} rows" if isinstance(rows, Dataset) else "a stream"
    return f"{name}: {size} of {listed(rows.column_names)}" if rows.column_names else f"{name}: {size}"


def digest(rows: Rows) -> Digest:
    """What tells a resumed run that its data changed. A stream is not read: `streamed_files` covers a local one."""
    if not isinstance(rows, Dataset):
        return Digest("streamed", rows)
    columns = repr(column_digests(rows, rows.column_names))
    return Digest(f"{len(rows)} rows, xxh3 {xxh3_64_hexdigest(columns.encode())}", rows)


def streamed_files(source: str, split: str, **options: Any) -> list[Path]:
    """The files on this machine that a stream of the split would read. `options` are those of `load`."""
    if (path := Path(source).expanduser()).is_file():
        return [path]
    if _is_saved(path):
        return sorted((path / split if (path / split).is_dir() else path).rglob("data-*.arrow"))
    if not (path.is_dir() or options.get("data_files") or options.get("data_dir")):
        return []
    with explained(f"Cannot load {source}", *LOAD_ERRORS):
        found = load_dataset_builder(str(path) if path.is_dir() else source, **options).config.data_files or {}
    names = found.get(split) or [name for names in found.values() for name in names]
    return [Path(name) for name in names if Path(name).is_file()]


def _is_saved(path: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or (path / "state.json").is_file()


def _read_found_files(
    source: str, columns: Columns, streaming: bool, encoding: str | None, options: Mapping[str, Any]
) -> Mapping[str, Dataset] | None:
    """`datasets` says which files make which split."""
    with explained(f"Cannot load {options.get('data_files') or source}", *LOAD_ERRORS):
        builder = load_dataset_builder(source, **options)
    files = {str(split): [Path(name) for name in names] for split, names in (builder.config.data_files or {}).items()}
    is_plain = all(file.suffix.lower() in SUFFIXES and file.is_file() for names in files.values() for file in names)
    # A dataset's card may tell `datasets` how to read its files, and Parquet streams without a copy.
    is_told = any(getattr(builder.config, option, None) for option in ("field", "column_names", "names", "columns"))
    if (
        not (files and is_plain and builder.name in _FILE_LOADERS)
        or is_told
        or (streaming and builder.name == "parquet")
    ):
        return None
    return _Splits(files, lambda split: read_files(files[split], columns, encoding))
