"""The texts in a user's row, whichever kind of file it came from."""

import math
from typing import Any

from .errors import UsageError


def text_of(column: str, value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        raise UsageError(f"`{column}` is empty.")
    if not isinstance(value, str | int | float):
        raise UsageError(f"`{column}` must be text or a number; got {type(value).__name__}.")
    return str(value).strip()


def entries_of(column: str, values: Any) -> tuple[str, ...]:
    """A list, or in a CSV file its entries with `|` between them."""
    values = values.tolist() if hasattr(values, "tolist") else values  # as pandas gives them
    if values is None or values == "":
        return ()
    entries = values if isinstance(values, list | tuple) else text_of(column, values).split("|")
    return tuple(text_of(column, entry) for entry in entries)
