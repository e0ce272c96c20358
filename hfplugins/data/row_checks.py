"""That all rows have one format, and that a chat is one which a template renders as it was meant."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..errors import UsageError
from ..lm.rows import has_content
from ..messages import printable
from .columns import FORMAT_COLUMNS, Columns

_ROLES = ("system", "user", "assistant", "tool")
_KINDS = {str: "text", bool: "true or false", int: "a number", list: "a list", dict: "an object"}

Place = tuple[Path, str]  # a file, and the line or row in it


class RowChecks:
    """The checks across rows. It keeps only the place where it first saw each column's type, or its absence."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._kinds: dict[str, tuple[Place, str]] = {}
        self._lacking: dict[str, Place] = {}

    def add(self, place: Place, row: Mapping[str, Any]) -> None:
        filled = {column for column, value in row.items() if value is not None}
        row = {column: value for column, value in row.items() if not self._columns.is_note(column, filled)}
        for column, value in row.items():
            if value is not None:
                kind = "a number" if isinstance(value, float) else _KINDS.get(type(value), "of another type")
                first, usual = self._kinds.setdefault(column, (place, kind))
                if kind != usual and (column in self._columns.mapping or self._columns.knows(column)):
                    where = _seen_from(place, first)
                    raise refusal(place, f"`{column}` is {kind} here, but {usual} on {where}. A column needs one type")
        for column in FORMAT_COLUMNS:
            if (value := row.get(column)) is None:
                self._lacking.setdefault(column, place)
            elif defect := _defect(column, value):
                raise refusal(place, f"`{column}` {defect}")
            if column in self._kinds and (lacking := self._lacking.get(column)):
                where = _seen_from(lacking, self._kinds[column][0])
                raise refusal(lacking, f"`{column}` is missing or null, but {where} has it. All rows need one format")


def refusal(place: Place, cause: object) -> UsageError:
    return UsageError(printable(f"{place[0]}, {place[1]}: {cause}."))


def _seen_from(here: Place, there: Place) -> str:
    return there[1] if here[0] == there[0] else f"{there[1]} of {there[0]}"


def _defect(column: str, value: Any) -> str | None:
    if column == "input_ids":
        return None if isinstance(value, list) else f"must be a list of numbers; got {value!r:.40}"
    if isinstance(value, str) and column != "messages":
        return None
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        shown = json.dumps(value, default=str)
        return f"must be {'' if column == 'messages' else 'text or '}a list of messages; got {shown:.40}"
    for message in value:
        role = message.get("role", message.get("from"))
        if not isinstance(role, str):
            return "has a message without a `role`"
        if not has_content({key: value for key, value in message.items() if value is not None}):
            return "has a message without `content`"
        # Other roles are some template's own. A misspelt one would be skipped, or go without a loss.
        if role not in _ROLES and (meant := re.sub("[^a-z]", "", normalize("NFKD", role).lower())) in _ROLES:
            return f"has the role {role!r}, which chat templates know only as {meant!r}"
    return None
