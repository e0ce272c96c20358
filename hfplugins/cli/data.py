"""Finding a dataset by its name: a file, a folder or a Hub repository."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from datasets import (
    Dataset,
    DatasetDict,
    IterableDataset,
    concatenate_datasets,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from datasets.exceptions import DatasetGenerationError, DatasetsError
from transformers import TrainingArguments
from trl import DatasetMixtureConfig, ScriptArguments, get_dataset

from ..core.errors import UsageError
from .data_files import SUFFIXES, read_file
from .messages import explained, listed, suggest

Rows: TypeAlias = Dataset | IterableDataset
Formats = tuple[tuple[str, ...], ...]  # each a set of columns that is enough

_LOAD_ERRORS = (OSError, ValueError, DatasetsError)
_MOST_ROWS_HASHED = 20_000


def read_dataset(source: str | Mapping[str, Any]) -> Dataset:
    """The `train` split or the only one. A mapping has a `path`, and may choose a config's `name` and a `split`."""
    options = {"path": source} if isinstance(source, str) else dict(source)
    if "path" not in options or options.keys() - {"path", "name", "split"}:
        raise UsageError(f"A dataset needs a `path`, and may have a `name` and a `split`; got {listed(options)}.")
    path = str(options["path"])
    splits = read_splits(path, options.get("name"))
    if "split" not in options and len(splits) > 1 and "train" not in splits:
        raise UsageError(f"{path} has no split `train`; it has {listed(splits)}. Write `{{path: {path}, split: ...}}`.")
    return _split(splits, options.get("split", next(iter(splits)) if len(splits) == 1 else "train"), path)


def read_splits(source: str, config: str | None = None, streaming: bool = False) -> dict[str, Rows]:
    """A dataset's splits. A file has one, `train`."""
    path = Path(source).expanduser()
    if not source.strip():
        raise UsageError("A dataset's name is empty. Give a file, a folder or a Hub name.")
    if path.is_file():
        splits = {"train": read_file(path)}
    elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        with explained(f"Cannot load {source}", *_LOAD_ERRORS):
            saved = load_from_disk(str(path))
        splits = dict(saved) if isinstance(saved, DatasetDict) else {"train": saved}
    elif path.is_dir():
        return _read_folder(path, config, streaming)
    elif path.suffix.lower() in SUFFIXES or source.startswith((".", "/", "~")) or len(path.parts) > 2:
        beside = [str(other) for other in path.parent.glob("*") if other.suffix.lower() in SUFFIXES]
        raise UsageError(f"{source} does not exist (the working directory is {Path.cwd()}).{suggest(source, beside)}")
    else:
        with explained(f"`{source}` is no file or folder here, and the Hub did not give it", *_LOAD_ERRORS):
            return dict(load_dataset(source, name=config, streaming=streaming))
    return {name: rows.to_iterable_dataset() if streaming else rows for name, rows in splits.items()}


def read_training_data(
    script: ScriptArguments, mixture: DatasetMixtureConfig, args: TrainingArguments
) -> tuple[Rows, Rows | None]:
    """The rows to train on and, if the run evaluates, the rows for that."""
    evaluates = args.eval_strategy != "no"
    if mixture.datasets:
        source = "the `datasets` mixture"
        with explained(f"Cannot load {source}", *_LOAD_ERRORS):
            splits = dict(get_dataset(dataclasses.replace(mixture, test_split_size=None)))
    elif script.dataset_name:
        source = script.dataset_name
        splits = read_splits(source, script.dataset_config, script.dataset_streaming)
    else:
        raise UsageError("The recipe names no data. Set `dataset_name` to a file, a folder or a Hub name.")
    train = _split(splits, script.dataset_train_split, source)
    lacks_test = evaluates and script.dataset_test_split not in splits
    if mixture.test_split_size is not None and (mixture.datasets or lacks_test):
        # Not left to TRL, whose split has no seed: each rank, and each resume, would get other rows.
        with explained("`test_split_size`", ValueError, AttributeError):
            parts = train.train_test_split(mixture.test_split_size, seed=args.seed)
        return parts["train"], parts["test"] if evaluates else None
    if lacks_test:
        raise UsageError(
            f"`eval_strategy` needs a `{script.dataset_test_split}` split, and {source} has {listed(splits)}. "
            "Set `dataset_test_split`, or `test_split_size` to hold out some training rows."
        )
    return train, _split(splits, script.dataset_test_split, source) if evaluates else None


def check_columns(source: str, rows: Rows, reader: str, formats: Formats) -> None:
    columns = rows.column_names  # which a stream may not know
    if columns is not None and not any(set(needed) <= set(columns) for needed in formats):
        wanted = "; or ".join(" and ".join(f"`{column}`" for column in needed) for needed in formats)
        raise UsageError(f"{source} has the columns {listed(columns)}. {reader} needs {wanted}.")


def digest(rows: Rows) -> str:
    """What tells a resumed run that its data changed. A large dataset is sampled, and a stream is not read."""
    if not isinstance(rows, Dataset):
        return "streamed"
    sample = rows.select(range(0, len(rows), -(-len(rows) // _MOST_ROWS_HASHED)))
    sha = hashlib.sha256()
    for batch in sample.with_format("arrow").iter(batch_size=256):
        sha.update(repr(batch.to_pylist()).encode())
    return f"{len(rows)} rows, sha256 {sha.hexdigest()[:16]}"


def _split(splits: dict[str, Rows], name: str, source: str) -> Rows:
    if name not in splits:
        raise UsageError(f"{source} has no split `{name}`; it has {listed(splits)}.")
    if isinstance(splits[name], Dataset) and len(splits[name]) == 0:
        raise UsageError(f"The `{name}` split of {source} has no rows.")
    return splits[name]


def _read_folder(path: Path, config: str | None, streaming: bool) -> dict[str, Rows]:
    """As TRL reads it, but that CSV values stay text and that a bad file is named with its line."""
    with explained(f"Cannot load {path}", *_LOAD_ERRORS):
        builder = load_dataset_builder(str(path), name=config)
    files = {str(split): [Path(name) for name in names] for split, names in (builder.config.data_files or {}).items()}
    readable = [file for names in files.values() for file in names if file.suffix.lower() in SUFFIXES]
    if builder.name == "csv" and not streaming and len(readable) == sum(map(len, files.values())):
        with explained(f"Cannot load {path}", ValueError):
            return {split: concatenate_datasets([read_file(f) for f in names]) for split, names in files.items()}
    try:
        return dict(load_dataset(str(path), name=config, streaming=streaming))
    except _LOAD_ERRORS as error:
        for file in readable:
            read_file(file)
        cause = error.__cause__ if isinstance(error, DatasetGenerationError) and error.__cause__ else error
        raise UsageError(f"Cannot load {path}: {cause}") from error
