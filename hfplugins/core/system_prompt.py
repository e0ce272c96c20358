"""Finding the system prompt of the training data, which may be tokenised or packed already."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from datasets import IterableDataset
from jinja2 import TemplateError

_ROWS = 64
_SYSTEM, _USER = "SystemPlaceholder", "UserPlaceholder"


def find_system_prompt(dataset: Any, tokenizer: Any) -> str | None:
    """The commonest in the first rows. None if there is none, or if the template adds that one by itself."""

    def render(system: str | None) -> str:
        first = [{"role": "system", "content": system}] if system else []
        return tokenizer.apply_chat_template([*first, {"role": "user", "content": _USER}], tokenize=False)

    try:
        before, found, after = render(_SYSTEM).partition(_USER)[0].partition(_SYSTEM)
    except TemplateError:  # it has no such role
        return None
    if not found:
        return None
    pattern = re.compile(f"{re.escape(before)}(.+?){re.escape(after)}", re.DOTALL) if after else None
    counts = Counter(_of_row(row, tokenizer, pattern) for row in _first_rows(dataset) if isinstance(row, Mapping))
    return next((text for text, _ in counts.most_common() if text and render(text) != render(None)), None)


def _first_rows(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, IterableDataset):
        return islice(dataset.take(_ROWS), _ROWS)
    if hasattr(dataset, "__len__") and not hasattr(type(dataset), "__next__"):
        try:
            return [dataset[index] for index in range(min(len(dataset), _ROWS))]
        except (TypeError, NotImplementedError):
            pass
    return ()  # reading any other stream might use its rows up


def _of_row(row: Mapping[str, Any], tokenizer: Any, pattern: re.Pattern[str] | None) -> str | None:
    for column in ("messages", "prompt"):
        if isinstance(messages := row.get(column), list) and messages and isinstance(messages[0], Mapping):
            content = messages[0].get("content")
            return content if messages[0].get("role") == "system" and isinstance(content, str) else None
    tokens = row.get("input_ids", row.get("prompt_ids"))
    text = row.get("text") if tokens is None else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    match = pattern.search(text) if pattern and isinstance(text, str) else None
    return match[1] if match else None
