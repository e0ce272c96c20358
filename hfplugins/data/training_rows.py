"""A recipe's training rows as TRL will render them: in the standard spelling, and with no part of a chat lost."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from datasets import Dataset, Features, List

from ..compat import Json
from ..errors import UsageError
from ..lm.chat_checks import check_training_row
from ..lm.rows import CHAT_COLUMNS, MEDIA, Row, as_written, standard_row
from ..lm.training_data import SAMPLED_ROWS
from ..messages import explained, notify
from .sources import Rows


def standardised(rows: Rows) -> Rows:
    """The chats as they are read everywhere else.

    TRL would keep ShareGPT's `human` and `gpt`, which a template drops or writes as roles of their own. It would also
    ignore a `system` column, and train on the nulls with which Arrow pads a call's arguments.
    """
    first: Row = next(iter(rows), {})
    chats = [key for key in CHAT_COLUMNS if isinstance(first.get(key), list)]
    if not (chats := chats or ["conversations"] * isinstance(first.get("conversations"), list)):
        return rows
    old = [*chats, *["tools"] * (isinstance(rows, Dataset) and isinstance(rows.features.get("tools"), List))]
    new = ["messages" if key == "conversations" else key for key in old]
    respelt = partial(_respelt, rows, dict(zip(old, new, strict=True)))
    if not isinstance(rows, Dataset):
        return rows.map(respelt, remove_columns=old)
    if all(respelt(row) == {key: _without_nulls(row[key]) for key in old} for row in _texts(rows)):
        return rows
    others = {key: feature for key, feature in rows.features.items() if key not in old}
    as_json = dict.fromkeys(new, List(Json()))  # which gives no message the fields of another
    return rows.map(respelt, remove_columns=old, features=Features(others | as_json))


def check_chats(name: str, rows: Rows, tokenizer: Any, template: str | None) -> None:
    """Raise for the first row of which the chat template loses a part. Of a stream, the first rows are read."""
    first: Row = next(iter(rows), {})
    if "input_ids" in first:
        return
    has_chats = any(isinstance(first.get(key), list) for key in (*CHAT_COLUMNS, "conversations"))
    if first.get("system") and not has_chats:
        notify(f"The {name} data is strings, so its `system` column is not read. To train on it, give `messages`.")
    pruned: dict[str, int] = {}
    for index, row in enumerate(_texts(rows) if has_chats or first.get("tools") else ()):
        with explained(f"Row {index} of the {name} data, counting from 0, cannot be used", UsageError):
            row = standard_row(as_written(row, rows), any_size=True)
            pruned = dict.fromkeys(check_training_row(tokenizer, row, template), index) | pruned
    for what, index in pruned.items():
        notify(
            f"In the {name} data, as in row {index}, the {what} of a response is not trained on once a later turn "
            "follows it: the chat template keeps only the last. To train on each, split the chat at each response."
        )


def _texts(rows: Rows) -> Iterator[Row]:
    texts = rows.remove_columns([key for key in next(iter(rows)) if key in MEDIA])
    return iter(texts) if isinstance(rows, Dataset) else islice(texts, SAMPLED_ROWS)


def _respelt(rows: Rows, names: dict[str, str], row: Row) -> Row:
    with suppress(UsageError):  # far into a stream, the row is left to TRL
        standard = standard_row(as_written(row, rows), any_size=True)
        return {new: standard.get(new) for new in names.values()}
    return {new: row[old] for old, new in names.items()}


def _without_nulls(messages: list[Row] | None) -> list[Row] | None:
    return messages and [{key: value for key, value in each.items() if value is not None} for each in messages]
