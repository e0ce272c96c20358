"""Reading one data file, with errors that name the line and the cause."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unicodedata import normalize

import pyarrow as pa
from datasets import Dataset

from ..core.errors import UsageError
from .messages import explained, listed
from .text import read_text

Rows = Iterator[tuple[int, Any]]  # each with the line on which it starts

# Trainers choose a format from the first row, so these columns must be in all rows or in none.
_FORMAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected", "text", "input_ids")
_ROLES = ("system", "user", "assistant", "tool")
_KINDS = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"\s*")


def read_file(path: Path) -> Dataset:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UsageError(f"{path} has an unknown format. A data file's name ends in one of {listed(SUFFIXES)}.")
    if suffix == ".parquet":
        return _read_parquet(path)
    rows = list(_PARSERS[suffix](path, read_text(path)))
    if not rows:
        raise UsageError(f"{path} has no rows.")
    columns = _check_rows(path, rows)
    # Nested objects whose keys differ, as tool calls do, are kept as they are and not padded with nulls.
    with explained(f"{path} does not fit in a table", pa.ArrowException, OverflowError, ValueError, TypeError):
        return Dataset.from_dict({c: [row.get(c) for _, row in rows] for c in columns}, on_mixed_types="use_json")


def _read_parquet(path: Path) -> Dataset:
    from pyarrow import parquet

    with explained(f"{path} is not a readable Parquet file", pa.ArrowException, OSError):
        table = parquet.read_table(path)
    if table.num_rows == 0:
        raise UsageError(f"{path} has no rows.")
    for column in _FORMAT_COLUMNS:
        if column in table.column_names and 0 < table[column].null_count < table.num_rows:
            row = table[column].is_null().index(True).as_py() + 1
            raise UsageError(f"{path}, row {row}: `{column}` is null. Fill it in, or remove the row.")
    return Dataset(table)


def _parse_json(path: Path, text: str) -> Rows:
    """One array of rows, or rows one after another. Both turn up under either suffix."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted = 1, 0

    def skip(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    def fail(position: int, cause: str) -> UsageError:
        return UsageError(f"{path}, line {text.count(chr(10), 0, position) + 1}: {cause}.")

    position = skip(0)
    if in_array := text.startswith("[", position):
        position = skip(position + 1)
    while position < len(text) and not (in_array and text[position] == "]"):
        line, counted = line + text.count("\n", counted, position), position
        try:
            row, end = decoder.raw_decode(text, position)
            if _SURROGATE_ESCAPE.search(text, position, end):
                json.dumps(row, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            found = repr(text[error.pos : error.pos + 20]) if error.pos < len(text) else "the end of the file"
            where = f"line {error.lineno}, column {error.colno}: {found}"
            raise fail(position, f"invalid JSON ({error.msg.removesuffix(' at')} at {where})") from error
        except UnicodeEncodeError as error:
            raise fail(position, "a string holds half of a surrogate pair, as left by cutting an emoji") from error
        except ValueError as error:
            raise fail(position, str(error)) from error
        yield line, row
        position = skip(end)
        if in_array and text.startswith(",", position):
            position = skip(position + 1)
    if in_array and position == len(text):
        raise fail(position, "the array is not closed, so the file may be cut short")
    if in_array and skip(position + 1) < len(text):
        raise fail(skip(position + 1), "more follows the array. Write one array of rows, or one object a line")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"`{next(key for key in keys if keys.count(key) > 1)}` appears twice in one object")
    return result


def _parse_table(path: Path, text: str) -> Rows:
    """Every value stays text, so that an answer of `007` or `None` reaches the model as written."""
    text = re.sub(r"\Asep=.\n", "\n", text)  # Excel's hint
    first = text.lstrip().partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t|", key=first.count)
    header: list[str] = []
    for line, cells in _records(path, text, delimiter, padded=f"{delimiter} " in first):
        if not header:
            header = [cell.strip() for cell in cells]
            if repeated := {name for name in header if name and header.count(name) > 1}:
                raise UsageError(f"{path}, line {line}: the header has {listed(sorted(repeated))} more than once.")
        elif [cell.strip() for cell in cells] == header:
            raise UsageError(f"{path}, line {line}: this row repeats the header. Remove it.")
        elif any(cells[len(header) :]) or any(header[len(cells) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} value(s), but the header has {len(header)}: {listed(header)}. "
                f"The first line must name the columns, and a value that holds {delimiter!r} needs double quotes."
            )
        else:
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            if blank := [column for column in _FORMAT_COLUMNS if row.get(column) == ""]:
                raise UsageError(f"{path}, line {line}: `{blank[0]}` is empty. Fill it in, or remove the row.")
            yield line, row


def _records(path: Path, text: str, delimiter: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f'{path}, line {line}: {error}. Close every quote, and write "" for one inside.') from error


def _check_rows(path: Path, rows: list[tuple[int, Any]]) -> list[str]:
    """Return the columns, if each has one type."""
    first_seen: dict[str, tuple[int, str]] = {}
    for line, row in rows:
        if not isinstance(row, dict):
            raise UsageError(f"{path}, line {line}: a row must be a JSON object; got {json.dumps(row):.40}.")
        for column, value in row.items():
            if value is not None:
                first_line, kind = first_seen.setdefault(column, (line, _KINDS[type(value)]))
                if kind != _KINDS[type(value)]:
                    raise UsageError(
                        f"{path}, line {line}: `{column}` is {_KINDS[type(value)]} here, but {kind} on line "
                        f"{first_line}. A column needs one type."
                    )
    for column in filter(first_seen.__contains__, _FORMAT_COLUMNS):
        for line, row in rows:
            if row.get(column) is None:
                raise UsageError(
                    f"{path}, line {line}: `{column}` is missing or null, but line {first_seen[column][0]} has it. "
                    "All rows need the same format."
                )
            if column != "input_ids" and (defect := _defect(row[column], chat_only=column == "messages")):
                raise UsageError(f"{path}, line {line}: `{column}` {defect}.")
    return list(first_seen)


def _defect(value: Any, chat_only: bool) -> str | None:
    """Why a value is neither text nor a chat that a template renders as it was meant."""
    if isinstance(value, str) and not chat_only:
        return None
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        return f"must be {'' if chat_only else 'text or '}a list of messages; got {json.dumps(value):.40}"
    for message in value:
        role = message.get("role", message.get("from"))
        if not isinstance(role, str):
            return "has a message without a `role`"
        if all(message.get(key) is None for key in ("content", "value", "tool_calls")):
            return "has a message without `content`"
        # Other roles are some template's own. A misspelt one would be skipped, or go without a loss.
        if role not in _ROLES and (meant := re.sub("[^a-z]", "", normalize("NFKD", role).lower())) in _ROLES:
            return f"has the role {role!r}, which chat templates know only as {meant!r}"
    return None


_PARSERS: dict[str, Callable[[Path, str], Rows]] = {
    ".jsonl": _parse_json,
    ".json": _parse_json,
    ".csv": _parse_table,
    ".tsv": _parse_table,
}
SUFFIXES = (*_PARSERS, ".parquet")
