"""The texts in a user's rows, whichever kind of file they came from."""

import math
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar

from ..errors import UsageError
from ..lm.rows import as_written

T = TypeVar("T")


def read_each(name: str, rows: Any, read: Callable[[Any], T], *, may_be_empty: bool = False) -> list[T]:
    """An error of `read` gets the number of its row. A set is refused, as each process would order it differently."""
    if isinstance(rows, str | Mapping | Set) or hasattr(rows, "iloc") or not hasattr(rows, "__len__"):
        raise UsageError(f"`{name}` must be a `Dataset` or a list of rows; got {type(rows).__name__}.")
    if len(rows) == 0 and not may_be_empty:
        raise UsageError(f"`{name}` has no rows.")
    found = []
    for index, row in enumerate(rows):
        try:
            found.append(read(as_written(row, rows)))
        except UsageError as error:
            raise UsageError(f"Row {index} of `{name}`, counting from 0: {error}") from None
    return found


def value_of(row: Any, column: str, setting: str | None = None) -> Any:
    """`setting` is the one that names the column, if any does."""
    if not isinstance(row, Mapping):
        raise UsageError(f"it must be a mapping; got {type(row).__name__}.")
    if column not in row:
        way_out = f" Set `{setting}`." if setting else ""
        raise UsageError(f"it has no `{column}`, but {', '.join(map(str, row))}.{way_out}")
    return row[column]


def text_of(column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        raise UsageError(f"`{column}` is empty.")
    if not isinstance(value, str | int | float):
        raise UsageError(f"`{column}` must be text or a number; got {type(value).__name__}.")
    return str(value).strip()


def entries_of(column: str, values: Any) -> tuple[str, ...]:
    """A list, or in a CSV file its entries with `|` between them. A blank beside others is only padding."""
    values = values.tolist() if hasattr(values, "tolist") else values  # as pandas gives them
    if values is None or values == "":
        return ()
    entries = values if isinstance(values, list | tuple) else text_of(column, values).split("|")
    return tuple(text_of(column, entry) for entry in [each for each in entries if str(each).strip()] or entries)
