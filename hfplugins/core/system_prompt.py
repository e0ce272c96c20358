"""Finding the system prompt of the training data, which may be tokenised or packed already."""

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
        opening, _, closing = render(_SYSTEM).partition(_USER)
    except TemplateError:  # it has no such role
        return None
    before, found, after = opening.partition(_SYSTEM)
    if not found:
        return None
    rows = [row for row in _first_rows(dataset) if isinstance(row, Mapping)]
    counts = Counter(filter(None, map(_stated, rows)))
    if after and not counts:
        texts = [_text(row, tokenizer) for row in rows]
        counts = _between(texts, before, after) if after.strip() else _shared(texts, before, after, closing)
    return next((text for text, _ in counts.most_common() if text and render(text) != render(None)), None)


def _between(texts: list[str], before: str, after: str) -> Counter[str]:
    rests = (text[text.index(before) + len(before) :] for text in texts if before in text)
    return Counter(rest[: rest.index(after)] for rest in rests if after in rest)


def _shared(texts: list[str], before: str, gap: str, closing: str) -> Counter[str]:
    """Gemma's template parts it from the user's words by a gap alone, so it shows only as a start that rows share."""
    counts = Counter[str]()
    for turn in _between(texts, before, closing) if closing else ():
        parts = turn.split(gap)
        counts.update(gap.join(parts[:count]) for count in range(len(parts) - 1, 0, -1))  # the longest wins a tie
    return Counter({text: count for text, count in counts.items() if count > 1})


def _first_rows(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, IterableDataset):
        return islice(dataset.take(_ROWS), _ROWS)
    if hasattr(dataset, "__len__") and not hasattr(type(dataset), "__next__"):
        try:
            return [dataset[index] for index in range(min(len(dataset), _ROWS))]
        except (TypeError, NotImplementedError):
            pass
    return ()  # reading any other stream might use its rows up


def _stated(row: Mapping[str, Any]) -> str | None:
    for column in ("messages", "prompt"):
        if isinstance(messages := row.get(column), list) and messages and isinstance(messages[0], Mapping):
            content = messages[0].get("content")
            return content if messages[0].get("role") == "system" and isinstance(content, str) else None
    return None


def _text(row: Mapping[str, Any], tokenizer: Any) -> str:
    tokens = row.get("input_ids", row.get("prompt_ids"))
    text = row.get("text") if tokens is None else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return text if isinstance(text, str) else ""
