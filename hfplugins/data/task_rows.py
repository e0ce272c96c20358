"""Rows of an input, an output and perhaps options, as StablePrompt and Context Tuning take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..errors import UsageError
from ..lm.reasoning import reasoning_of
from ..lm.rows import SYSTEM_ROLES, content_text, refuse_media, split_prompt, standard_row, template_options
from .fields import entries_of, read_each, text_of, value_of

_MOST_CLASSES, _ROWS_PER_CLASS = 10, 4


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


def are_classes(outputs: Sequence[str]) -> bool:
    """Whether rows without options have so few distinct outputs, so often, that these are a classification's."""
    return len(set(outputs)) <= min(_MOST_CLASSES, len(outputs) / _ROWS_PER_CLASS)


def inferred_classes(rows: Sequence[Row], columns: ColumnNames) -> tuple[str, ...]:
    """The outputs, if the rows have no options and these are two or more classes. No `options_column` means none."""
    outputs = [str(row.output) for row in rows]
    is_open = columns.options_column is not None and not rows[0].options
    return tuple(sorted(set(outputs))) if is_open and len(set(outputs)) > 1 and are_classes(outputs) else ()


def formats_of(columns: ColumnNames) -> tuple[tuple[str, ...], ...]:
    """The sets of columns of which a dataset needs one."""
    return (columns.input_column, columns.output_column), ("prompt", "completion"), ("messages",), ("conversations",)


def input_column_of(own: Sequence[str], columns: ColumnNames) -> str:
    """Which of a checked dataset's columns holds the input."""
    return next(needed[0] for needed in formats_of(columns) if set(needed) <= set(own))


def _as_task_row(given: Mapping[str, Any], columns: ColumnNames) -> Mapping[str, Any]:
    """A row to fine-tune on serves too, if it is one request and its response. A system message opens the input."""
    refuse_media(row := standard_row(given))
    (prompt, response), system = split_prompt(row), row.get("system")
    if isinstance(prompt, list):
        chat = [*prompt, *(response or ())]
        system = content_text(chat.pop(0)) if chat and chat[0]["role"] in SYSTEM_ROLES else None
        is_exchange = [each["role"] for each in chat] in (["user"], ["user", "assistant"])
        if not is_exchange or any(each.get("tool_calls") or reasoning_of(each) for each in chat):
            raise UsageError(
                "a task's row is one request and its answer. Its other turns, calls or reasoning would be lost."
            )
        prompt, response = content_text(chat[0]), content_text(chat[1]) if chat[1:] else None
    if unread := [key for key, value in template_options(row).items() if value]:
        raise UsageError(f"a task's row is one request and its answer, so its `{unread[0]}` would be lost.")
    text = f"{system}\n\n{prompt}" if system and prompt else prompt
    return {**given, columns.input_column: text, columns.output_column: response}


def _read_row(number: int, given: Any, columns: ColumnNames, labelled: bool) -> Row:
    is_trl_row = isinstance(given, Mapping) and any(given.get(key) for key in ("prompt", "messages", "conversations"))
    if is_trl_row and columns.input_column not in given:
        given = _as_task_row(given, columns)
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
