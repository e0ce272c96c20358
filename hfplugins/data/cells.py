"""Lists in the cells of a CSV or TSV file: as JSON, or as pandas writes them."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from typing import Any

from ..errors import UsageError
from .columns import FORMAT_COLUMNS, LIST_COLUMNS, Columns
from .json_rows import without_repeats

_CHAT = re.compile(
    r"""\s*\[\s*\{(\s*["'](role|content)["']\s*:|(?=.*["']role["']\s*:)(?=.*["']content["']\s*:))""", re.DOTALL
)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)


def read_cell(column: str, cell: str, columns: Columns, own: Collection[str]) -> Any:
    """Only a column that trainers read as a list is parsed, so other text may look like anything."""
    text = cell.strip()
    if column in FORMAT_COLUMNS and not text and not columns.is_note(column, own):
        raise UsageError(f"`{column}` is empty. Fill it in, or remove the row")
    if column in columns.choices:
        is_list = text.startswith("[") and "|" not in _STRING.sub("", text)
        return _parsed(column, text, str) if is_list else cell or None
    if column in LIST_COLUMNS:
        return _parsed(column, text) if text.startswith("[") else cell or None
    return _parsed(column, text) if column in FORMAT_COLUMNS and column != "text" and _CHAT.match(text) else cell


def _parsed(column: str, text: str, number: type | None = None) -> Any:
    try:
        try:
            value = json.loads(
                text, strict=False, parse_int=number, parse_float=number, object_pairs_hook=without_repeats
            )
        except json.JSONDecodeError:
            # NumPy prints no commas, and Python would join the texts into one.
            if re.search(r"'\s*'", _STRING.sub("'", text)):
                raise
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text)
        return json.loads(json.dumps(value, ensure_ascii=False).encode())  # which refuses what JSON cannot hold
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f'`{column}` begins as a list and is none: {text!r:.60}. Write it as JSON, such as ["a", "b"]'
        ) from None
