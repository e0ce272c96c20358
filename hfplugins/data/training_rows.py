"""A recipe's training rows as TRL will render them: ShareGPT's turns as messages, and none of a chat lost."""

from itertools import islice
from typing import Any

from datasets import Dataset, Features, Json, List

from ..errors import UsageError
from ..lm.chat_checks import check_training_row
from ..lm.rows import MEDIA, as_written, standard_row
from ..lm.training_data import SAMPLED_ROWS
from ..messages import explained, notify
from .sources import Rows

_CHATS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")


def with_standard_roles(rows: Rows) -> Rows:
    """TRL would keep ShareGPT's `human` and `gpt`, which a chat template drops, or writes as roles of their own."""
    first: dict[str, Any] = next(iter(rows), {})
    chats = [key for key in _CHATS if isinstance(first.get(key), list)]
    roles = {None if "from" in message else message.get("role") for key in chats for message in first[key]}
    if "conversations" not in chats and roles.isdisjoint({None, "human", "gpt"}):
        return rows
    new = ["messages" if key == "conversations" else key for key in chats]
    options: dict[str, Any] = {"remove_columns": chats}
    if isinstance(rows, Dataset):  # as JSON, which gives no message the fields of another
        others = {key: feature for key, feature in rows.features.items() if key not in chats}
        options["features"] = Features(others | dict.fromkeys(new, List(Json())))
    return rows.map(lambda row: {key: standard_row(row)[key] for key in new}, **options)


def check_chats(name: str, rows: Rows, tokenizer: Any, template: str | None) -> None:
    """Raise for the first row of which the chat template loses a part. Of a stream, the first rows are read."""
    first: dict[str, Any] = next(iter(rows), {})
    if "input_ids" in first or not (first.get("tools") or any(isinstance(first.get(key), list) for key in _CHATS)):
        return
    texts = rows.remove_columns([key for key in first if key in MEDIA])
    pruned: dict[str, int] = {}
    for index, row in enumerate(texts if isinstance(rows, Dataset) else islice(texts, SAMPLED_ROWS)):
        with explained(f"Row {index} of the {name} data, counting from 0, cannot be used", UsageError):
            row = standard_row({key: value for key, value in as_written(row, rows).items() if key != "system"})
            pruned = dict.fromkeys(check_training_row(tokenizer, row, template), index) | pruned
    for what, index in pruned.items():
        notify(
            f"In the {name} data, as in row {index}, the {what} of a response is not trained on once a later turn "
            "follows it: the chat template keeps only the last. To train on each, split the chat at each response."
        )
