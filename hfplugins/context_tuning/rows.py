"""A user's rows, checked and in one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.fields import entries_of, read_each, text_of, value_of
from ..errors import UsageError
from .config import ContextTuningConfig


@dataclass(frozen=True)
class Row:
    number: int  # in its dataset, from 0
    input: str
    output: str | None = None
    options: tuple[str, ...] = ()  # none, if the answer is free text


def read_rows(name: str, dataset: Any, args: ContextTuningConfig, *, labelled: bool) -> list[Row]:
    """Either all have options or none has. Rows that are not `labelled` may lack an output."""
    rows: list[Row] = []

    def add(given: Any) -> None:
        rows.append(given if isinstance(given, Row) else _row(len(rows), given, args, labelled))
        if bool(rows[-1].options) != bool(rows[0].options):
            raise UsageError("of this row and row 0, only one has `options`. Give them to all rows, or to none.")

    read_each(name, dataset, add)
    return rows


def shared_options(rows: Sequence[Row]) -> tuple[str, ...]:
    """The classes, if all rows have the same options in some order. Otherwise none."""
    return rows[0].options if len({frozenset(row.options) for row in rows}) == 1 else ()


def _row(number: int, given: Any, args: ContextTuningConfig, labelled: bool) -> Row:
    text = value_of(given, args.input_column, "input_column")
    value = value_of(given, args.output_column, "output_column") if labelled else given.get(args.output_column)
    output = text_of(args.output_column, value) if labelled or value is not None else None
    options = entries_of(str(args.options_column), given.get(args.options_column))
    if len(set(options)) == 1:
        raise UsageError(f"its only option is {options[0]!r}. Give a list, or in a CSV file put `|` between them.")
    if options and output is not None and output not in options:
        raise UsageError(f"the output {output!r} is not among its options, {list(options)}.")
    return Row(number, text_of(args.input_column, text), output, options)
