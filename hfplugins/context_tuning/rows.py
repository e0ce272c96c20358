"""A user's rows, checked and in one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError
from ..core.fields import entries_of, text_of


@dataclass(frozen=True)
class Row:
    input: str
    output: str | None = None
    options: tuple[str, ...] = ()  # none, if the answer is free text


def read_rows(name: str, dataset: Any, *, labelled: bool) -> list[Row]:
    """Either all have options or none has. Rows that are not `labelled` may lack an output."""
    if isinstance(dataset, str | Mapping) or not hasattr(dataset, "__len__"):
        raise UsageError(f"`{name}` must be a `Dataset` or a list of rows; got {type(dataset).__name__}.")
    if len(dataset) == 0:
        raise UsageError(f"`{name}` has no rows.")
    rows: list[Row] = []
    for index, given in enumerate(dataset):
        try:
            rows.append(_row(given, labelled))
            if bool(rows[-1].options) != bool(rows[0].options):
                raise UsageError("of this row and row 0, only one has `options`. Give them to all rows, or to none.")
        except UsageError as error:
            raise UsageError(f"Row {index} of `{name}`: {error}") from None
    return rows


def shared_options(rows: Sequence[Row]) -> tuple[str, ...]:
    """The classes, if all rows have the same options in some order. Otherwise none."""
    return rows[0].options if len({frozenset(row.options) for row in rows}) == 1 else ()


def _row(given: Any, labelled: bool) -> Row:
    if not isinstance(given, Mapping):
        raise UsageError(f"it must be a mapping; got {type(given).__name__}.")
    for column in ("input", "output")[: 1 + labelled]:
        if column not in given:
            raise UsageError(f"it has no `{column}`, but {', '.join(map(str, given))}.")
    output = text_of("output", given["output"]) if labelled or given.get("output") is not None else None
    options = entries_of("options", given.get("options"))
    if len(set(options)) == 1:
        raise UsageError(f"its only option is {options[0]!r}. Give a list, or in a CSV file put `|` between them.")
    if options and output is not None and output not in options:
        raise UsageError(f"the output {output!r} is not among its options, {list(options)}.")
    return Row(text_of("input", given["input"]), output, options)
