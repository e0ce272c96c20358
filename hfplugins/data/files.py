"""The one reader of data files. It checks every row, and holds only a batch of a large file at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features
from pyarrow import parquet

from ..errors import UsageError
from ..messages import explained, listed, notify
from .arrow_cache import cached
from .cells import read_cell
from .columns import FORMAT_COLUMNS, Columns
from .csv_rows import csv_rows
from .json_rows import json_rows
from .row_checks import Place, RowChecks, refusal
from .shapes import Shape, table_of, widened
from .text import decoded, find_encoding, readable

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_MOST_BYTES_IN_MEMORY = 4 * 2**20
_BATCH_ROWS = 1000


def read_file(path: Path, columns: Columns | None = None) -> Dataset:
    return read_files([Path(path)], columns or Columns())


def read_files(paths: Sequence[Path], columns: Columns) -> Dataset:
    """The rows of one split, which are all Parquet or all text."""
    size = 0
    for path in paths:
        if path.suffix.lower() not in SUFFIXES:
            raise UsageError(f"{path} has an unknown format. A data file's name ends in one of {listed(SUFFIXES)}.")
        with readable(path):
            size += path.stat().st_size
    convert = partial(_parquet_tables if paths[0].suffix.lower() == ".parquet" else _text_tables, paths, columns)
    if size > _MOST_BYTES_IN_MEMORY:
        rows, notices = cached(paths, repr(columns), convert)
    else:
        rows = Dataset(pa.concat_tables(convert(notices := [])).combine_chunks())
    for notice in notices:
        notify(notice)
    return rows


def _text_tables(paths: Sequence[Path], columns: Columns, notices: list[str]) -> Iterator[pa.Table]:
    """The files are read twice, since a column's type may be settled by the last row."""
    encodings = {}
    for path in paths:
        with readable(path), path.open("rb") as file:
            encodings[path], guess = find_encoding(path, file)
        notices += [guess] if guess else []
    checks, shapes = RowChecks(columns), dict[str, Shape]()
    for path in paths:
        for place, row in _text_rows(path, encodings[path], columns, notices.append):
            checks.add(place, row)
            try:
                for column, value in row.items():
                    shapes[column] = widened(shapes.get(column), value)
            except UsageError as error:
                raise refusal(place, error) from None
    if not (shapes := {column: shape for column, shape in shapes.items() if shape is not None}):
        raise _without_rows(paths)
    rows = (row for path in paths for _, row in _text_rows(path, encodings[path], columns, lambda _: None))
    while batch := list(islice(rows, _BATCH_ROWS)):
        with explained(f"{paths[0]} does not fit in a table", pa.ArrowException, OverflowError, RecursionError):
            yield table_of(batch, shapes)


def _text_rows(
    path: Path, encoding: str, columns: Columns, note: Callable[[str], None]
) -> Iterator[tuple[Place, dict[str, Any]]]:
    is_table, name = path.suffix.lower() in (".csv", ".tsv"), str(path)
    seen: dict[str, None] = {}

    @lru_cache(maxsize=64)
    def names_of(own: tuple[str, ...]) -> dict[str, str]:
        seen.update(dict.fromkeys(own))
        return columns.rename(own)

    with readable(path), decoded(path.open("rb"), encoding) as file:
        place = None
        for line, row in csv_rows(path, file, columns, note) if is_table else json_rows(path, file):
            place = name, f"line {line}"
            if not isinstance(row, dict):
                raise refusal(place, f"a row must be a JSON object; got {json.dumps(row):.40}")
            try:
                row = {column: row[own] for own, column in names_of(tuple(row)).items()}
                if is_table:
                    row = {column: read_cell(column, cell, columns, row) for column, cell in row.items()}
            except UsageError as error:
                raise refusal(place, error) from None
            yield place, row
    if place is None:
        note(f"{path} has no rows, and is left out.")
    else:
        columns.require_mapped(name, seen)


def _parquet_tables(paths: Sequence[Path], columns: Columns, notices: list[str]) -> Iterator[pa.Table]:
    checks, first, features = RowChecks(columns), None, None
    for path in paths:
        with (
            explained(f"{path} is not a readable Parquet file", pa.ArrowException, OSError),
            parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            if file.metadata.num_rows == 0:
                continue
            with explained(str(path), ValueError):
                own = Features.from_arrow_schema(file.schema_arrow)
                names = columns.rename(list(own))
            columns.require_mapped(str(path), own)
            renamed = Features({name: own[column] for column, name in names.items()})
            first, features = first or path, features or renamed
            if features != renamed:
                raise UsageError(f"{path} has other columns or types than {first}: {renamed}, and {features}.")
            checked, number = [name for name in features if name in FORMAT_COLUMNS], 0
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                table = pa.table({name: batch[column] for column, name in names.items()})
                table = table.select(list(features)).cast(features.arrow_schema)
                values = features.decode_batch(table.select(checked).to_pydict())
                for row in zip(*values.values(), strict=True):
                    checks.add((str(path), f"row {(number := number + 1)}"), dict(zip(values, row, strict=True)))
                yield table
    if first is None:
        raise _without_rows(paths)


def _without_rows(paths: Sequence[Path]) -> UsageError:
    others = ", nor have the other files of its split" if len(paths) > 1 else ""
    return UsageError(f"{paths[0]} has no rows with a value{others}.")
