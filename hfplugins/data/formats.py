"""What TRL's trainers would make of a dataset's columns, where that is a traceback or not what the user meant."""

from collections.abc import Collection, Sequence

import pyarrow.compute as pc
from datasets import Dataset

from ..errors import UsageError
from ..messages import listed, notify
from .sources import Rows

_BEFORE_TEXT = ("input_ids", "prompt", "completion", "messages", "conversations")  # SFT prefers these
# TRL tells text from messages by any one of these, and which one differs from process to process.
_TELLING = {"prompt", "completion", "messages", "chosen", "rejected"}


def only_supervised(rows: Rows, text: str, mapped: Collection[str]) -> Rows:
    """The rows in one format: the one that the user mapped, or else the first that SFT looks for."""
    first: dict[str, object] = next(iter(rows), {})
    filled = {name for name, value in first.items() if value is not None}
    formats = ({"prompt", "completion"}, {"messages"}, {"conversations"}, {text})
    chosen = next((names for names in formats if names <= set(mapped)), None)
    if chosen is None and "input_ids" not in filled:
        chosen = next((names for names in formats if names <= filled), None)
    # Beside another format, TRL would put `conversations` in its place, and give `text` its EOS token.
    return _without(rows, {*_TELLING, *_BEFORE_TEXT, text}.intersection(first) - chosen) if chosen else rows


def only_preferences(rows: Rows) -> Rows:
    return _without(rows, set(rows.column_names or ()) & {"messages", "completion"})


def _without(rows: Rows, rivals: set[str]) -> Rows:
    if not rivals:
        return rows
    notify(f"Training leaves out the column(s) {listed(sorted(rivals))}, as the rows have another format.")
    return rows.remove_columns(sorted(rivals))


def check_one_kind(rows: Rows, names: Sequence[str]) -> None:
    if len(present := [name for name in names if name in (rows.column_names or ())]) > 1:
        first = next(iter(rows.select_columns(present)))
        if len({isinstance(value, str) for value in first.values()}) > 1:
            raise UsageError(f"In the training data, {listed(present)} must all be text or all be messages.")


def check_texts(rows: Rows, text: str) -> None:
    is_read = isinstance(rows, Dataset) and set(rows.column_names).isdisjoint(_BEFORE_TEXT)
    if is_read and (empty := rows.data.column(text)).null_count:
        row = empty.is_null().index(True).as_py() + 1
        raise UsageError(f"In the training data, row {row} has no `{text}`. Fill it in, or remove the row.")


def check_tokens(rows: Rows, vocabulary: int) -> None:
    if isinstance(rows, Dataset) and "input_ids" in rows.column_names:
        highest = pc.max(pc.list_flatten(rows.data.column("input_ids"))).as_py()
        if isinstance(highest, int) and highest >= vocabulary:
            raise UsageError(
                f"The training data has the token {highest}, and the model has {vocabulary} tokens. Tokenise it with "
                "this model's tokenizer."
            )
