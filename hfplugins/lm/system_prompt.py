"""Finding the system prompt of the training data, which may be tokenised or packed already."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from .rows import Row
from .training_rows import sample_rows, tokens_of

_SYSTEM, _USER = "SystemPlaceholder", "UserPlaceholder"


def find_system_prompt(dataset: Any, tokenizer: Any) -> str | None:
    """The commonest in a sample of the rows. None if there is none, or if the template adds that one by itself."""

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
    rows = [dict(row) for row in sample_rows(dataset) or () if isinstance(row, Mapping)]
    counts = Counter(filter(None, map(_stated, rows)))
    if after and not counts:
        texts = [_text(row, tokenizer) for row in rows]
        counts = _between(texts, before, after) if after.strip() else _shared(texts, before, after, closing)
    return next((text for text, _ in counts.most_common() if text and render(text) != render(None)), None)


def _between(texts: list[str], before: str, after: str) -> Counter[str]:
    rests = (rest for text in texts for rest in (text.split(before)[1:] if before else [text]))  # of each packed row
    return Counter(rest[: rest.index(after)] for rest in rests if after in rest)


def _shared(texts: list[str], before: str, gap: str, closing: str) -> Counter[str]:
    """Gemma's template parts it from the user's words by a gap alone, so it shows only as a start that rows share."""
    counts = Counter[str]()
    for turn in _between(texts, before, closing) if closing else ():
        parts = turn.split(gap)
        counts.update(gap.join(parts[:count]) for count in range(len(parts) - 1, 0, -1))  # the longest wins a tie
    return Counter({text: count for text, count in counts.items() if count > 1})


def _stated(row: Row) -> str | None:
    for column in ("messages", "prompt"):
        if isinstance(messages := row.get(column), list) and messages and isinstance(messages[0], Mapping):
            content = messages[0].get("content")
            return content if messages[0].get("role") == "system" and isinstance(content, str) else None
    return None


def _text(row: Row, tokenizer: Any) -> str:
    tokens = tokens_of(row)
    text = row.get("text") if tokens is None else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return text if isinstance(text, str) else ""
