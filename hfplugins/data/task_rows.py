"""Rows of an input, an output and perhaps options, as StablePrompt and Context Tuning take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import UsageError
from .fields import entries_of, read_each, text_of, value_of


class ColumnNames(Protocol):
    """The fields of a trainer's config that name the columns."""

    input_column: str
    output_column: str
    options_column: str | None


@dataclass(frozen=True)
class Row:
    """A user's row, with its texts stripped."""

    number: int  # in its dataset, from 0
    input: str
    output: str | None = None
    options: tuple[str, ...] = ()  # none, if the answer is free text


def read_rows(
    name: str, dataset: Any, columns: ColumnNames, *, labelled: bool = True, check_options: bool = True
) -> list[Row]:
    """Read a dataset, which errors call `name`. Unless it is `labelled`, a row may lack an output."""
    rows: list[Row] = []

    def add(given: Any) -> None:
        rows.append(given if isinstance(given, Row) else _read_row(len(rows), given, columns, labelled))
        if check_options:
            _check_options(rows[-1], rows[0])

    read_each(name, dataset, add)
    return rows


def read_list(given: Any, column: str | None, columns: ColumnNames) -> tuple[str, ...]:
    """The texts in an optional column of a row. A column that is the input or the output holds no list."""
    if column is None or column in (columns.input_column, columns.output_column):
        return ()
    return entries_of(column, given.get(column))


def shared_options(rows: Sequence[Row]) -> tuple[str, ...]:
    """The classes, if all rows have the same options in some order. Otherwise none."""
    return rows[0].options if len({frozenset(row.options) for row in rows}) == 1 else ()


def _read_row(number: int, given: Any, columns: ColumnNames, labelled: bool) -> Row:
    text = text_of(columns.input_column, value_of(given, columns.input_column, "input_column"))
    output = None
    if labelled or given.get(columns.output_column) is not None:
        output = text_of(columns.output_column, value_of(given, columns.output_column, "output_column"))
    return Row(number, text, output, read_list(given, columns.options_column, columns))


def _check_options(row: Row, first: Row) -> None:
    if len(set(row.options)) == 1:
        raise UsageError(f"its only option is {row.options[0]!r}. Give a list, or in a CSV file put `|` between them.")
    if row.options and row.output not in (None, *row.options):
        raise UsageError(f"the output {row.output!r} is not among its options, {list(row.options)}.")
    if bool(row.options) != bool(first.options):
        raise UsageError("of this row and row 0, only one has `options`. Give them to all rows, or to none.")
