"""The one reader of data files. It checks every row, and holds only a batch of a large file at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features
from pyarrow import parquet

from ..errors import UsageError
from ..lm.rows import EXACT_READER
from ..messages import explained, listed, notify
from .arrow_cache import cached
from .arrow_types import MOST_LEVELS, Shape, feature_of, table_of, widened
from .columns import FORMAT_COLUMNS, Columns
from .csv_rows import csv_rows, has_header, read_cell
from .json_rows import json_rows
from .row_checks import Place, RowChecks, refusal
from .text import BadRow, open_text, text_lines

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # of those that fit equally well, the first is taken
SUFFIXES = (".jsonl", ".ndjson", ".json", *_DELIMITERS, ".txt", ".parquet")
_MOST_BYTES_IN_MEMORY = 4 * 2**20
_BATCH_ROWS = 1000


def read_files(paths: Sequence[Path], columns: Columns, encoding: str | None = None) -> Dataset:
    """The rows of one split, whose files are all Parquet or all text."""
    if unknown := [path for path in paths if path.suffix.lower() not in SUFFIXES]:
        raise UsageError(f"{unknown[0]} has an unknown format. A data file's name ends in one of {listed(SUFFIXES)}.")
    if paths[0].suffix.lower() == ".parquet":
        tables = _parquet_tables(paths, columns)
    else:
        for path in paths:  # apart from the conversion, which a cached copy skips
            if next(_text_rows(path, columns, encoding, notify), None) is None:
                notify(f"{path} has no rows, and is left out.")
        tables = _text_tables(paths, columns, encoding)
    if sum(path.stat().st_size for path in paths) > _MOST_BYTES_IN_MEMORY:
        rows = cached(paths, repr((columns, encoding)), tables)
    else:
        rows = Dataset(pa.concat_tables(tables).combine_chunks())
    rows.info.builder_name = None if paths[0].suffix.lower() == ".parquet" else EXACT_READER
    return rows


def _text_tables(paths: Sequence[Path], columns: Columns, encoding: str | None) -> Iterator[pa.Table]:
    """The files are read twice, since a column's type may be settled by the last row."""
    checks, shapes = RowChecks(columns), dict[str, Shape]()
    for path in paths:
        for place, row in _text_rows(path, columns, encoding):
            try:
                shapes |= {column: widened(shapes.get(column), value) for column, value in row.items()}
            except UsageError as error:
                raise refusal(place, error) from None
            checks.add(place, row)
    features = Features({name: feature_of(shape, name in columns.texts) for name, shape in shapes.items() if shape})
    if not features:
        raise _without_rows(paths)
    rows = (row for path in paths for _, row in _text_rows(path, columns, encoding))
    while batch := list(islice(rows, _BATCH_ROWS)):
        with explained(f"{paths[0]} does not fit in a table", pa.ArrowException, UnicodeError):
            yield table_of(batch, features)


def _text_rows(
    path: Path, columns: Columns, encoding: str | None, note: Callable[[str], None] = lambda _: None
) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each row with its columns under the names that are read."""
    seen: dict[str, None] = {}

    @lru_cache(maxsize=64)
    def names_of(own: tuple[str, ...]) -> dict[str, str]:
        seen.update(dict.fromkeys(own))
        return columns.rename(own)

    def on_title(line: int) -> None:
        note(f"{path}: the header is on line {line}, and what is above it is taken for a title.")

    with open_text(path, encoding) as file:
        suffix = path.suffix.lower()
        suffix = ".tsv" if suffix == ".txt" and has_header(file, columns) else suffix  # as Excel saves a table
        if delimiters := _DELIMITERS.get(suffix):
            rows = csv_rows(file, delimiters, columns, on_title)
        else:
            rows = _as_objects(text_lines(file) if suffix == ".txt" else json_rows(file), columns.default)
        for line, row in rows:
            try:
                row = {column: row[own] for own, column in names_of(tuple(row)).items()}
                row = {column: read_cell(column, row, columns) for column in row} if delimiters else row
            except UsageError as error:
                raise BadRow(line, error) from None
            yield (path, f"line {line}"), row
    if seen:
        columns.require_mapped(str(path), seen)


def _as_objects(rows: Iterator[tuple[int, Any]], column: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Rows are all objects or, if the first is one, all strings."""
    kind: type | None = None
    for line, row in rows:
        if not isinstance(row, kind := kind or (str if isinstance(row, str) else dict)):
            wanted = "a JSON object" if kind is dict else "a string, as the first is"
            raise BadRow(line, f"a row must be {wanted}; got {json.dumps(row):.40}")
        yield line, row if isinstance(row, dict) else {column: row}


def _parquet_tables(paths: Sequence[Path], columns: Columns) -> Iterator[pa.Table]:
    checks, first, features = RowChecks(columns), None, None
    for path in paths:
        with (
            explained(f"{path} is not a readable Parquet file", pa.ArrowException, OSError),
            parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            if file.metadata.num_rows == 0:
                continue
            if max(map(_levels, file.schema_arrow.types)) > MOST_LEVELS:
                raise UsageError(f"{path} has a column that is nested too deeply. The limit is {MOST_LEVELS} levels.")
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
                    checks.add((path, f"row {(number := number + 1)}"), dict(zip(values, row, strict=True)))
                yield table
    if first is None:
        raise _without_rows(paths)


def _levels(kind: pa.DataType) -> int:
    return max((1 + _levels(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def _without_rows(paths: Sequence[Path]) -> UsageError:
    others = ", nor have the other files of its split" if len(paths) > 1 else ""
    return UsageError(f"{paths[0]} has no rows with a value{others}.")
