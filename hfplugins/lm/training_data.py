"""What a sample of the training data shows, though it be tokenised, packed or streamed: chats, and system prompts."""

import copy
import inspect
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from statistics import fmean
from typing import Any

import datasets
import torch

from ..compat import with_new_columns
from ..distributed import ranks
from ..errors import UsageError
from ..isolation import seeded_rng
from .chat_format import ChatFormat
from .chat_template import render_chat
from .rows import MEDIA, SYSTEM_ROLES, Row, content_text, shared_length, standard_message

SAMPLED_ROWS = 1024
_USUAL_LENGTH = 256
_FREQUENT = 0.05  # the share of the rows with a system prompt from which one is probed
_SYSTEM, _USER = "SystemPlaceholder", "UserPlaceholder"


def row_count(dataset: Any) -> int | None:
    """None for a stream."""
    is_stream = isinstance(dataset, datasets.IterableDataset | torch.utils.data.IterableDataset)
    return None if is_stream or not isinstance(dataset, Sized) else len(dataset)


def sample_rows(dataset: Any, most: int = SAMPLED_ROWS, *, media: bool = False) -> Iterator[Any] | None:
    """Rows from all over a dataset, or the first of a stream. None for a stream that reading would use up.

    Without `media`, columns that are slow to decode may be left out.
    """
    if dataset is None:
        return iter(())
    if isinstance(dataset, datasets.IterableDataset):
        return islice(dataset.take(most), most)
    if row_count(dataset) is None:
        if _reads_a_shared_iterator(dataset):
            return None
        try:
            return iter(list(islice(copy.deepcopy(dataset), most)))
        except Exception:  # it holds a generator or a connection, or runs only in a loader's workers
            return None
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom" and not media:
        dataset = dataset.remove_columns([name for name in MEDIA if name in dataset.column_names])
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), most))
    return (dataset[index] for index in sorted(indices))


def trains_on_chats(dataset: Any, chat_format: ChatFormat, collate: Callable[[list[Any]], Any] | None = None) -> bool:
    """Whether any sampled row reaches the model through the chat template.

    Args:
        collate: The trainer's collator, for rows that only it turns into tokens.
    """
    if not chat_format.has_template:
        return False
    if (rows := sample_rows(dataset)) is None:
        raise UsageError(
            "Rows of strings take the form of the training data, which is a stream that cannot be read twice. Give "
            "them as `messages`, or make the training data a `datasets.IterableDataset`."
        )
    with seeded_rng(0):  # a transform or a collator may draw at random
        return any(_is_chat(row, chat_format, collate) for row in rows)


def mean_length(dataset: Any) -> float:
    """The tokens of a typical row, on all ranks. Rows that are not tokenised yet are taken to have a usual length."""
    with seeded_rng(0):
        rows = [row for row in sample_rows(dataset) or () if isinstance(row, Mapping)]
    lengths = [len(tokens) for tokens in map(_tokens_of, rows) if tokens]
    return ranks.broadcast(fmean(lengths) if lengths else _USUAL_LENGTH)


def is_tokenised(dataset: Any) -> bool:
    """False if the first row is text, which then only the trainer's collator can turn into tokens."""
    with seeded_rng(0):
        first = next(sample_rows(dataset) or iter(()), None)
    return not isinstance(first, Mapping | str) or (isinstance(first, Mapping) and "input_ids" in first)


def find_system_prompts(rows: Iterable[Any], tokenizer: Any) -> list[str]:
    """The rows' commonest system prompt and any other frequent ones, but for one that the template adds anyway."""

    def render(system: str | None) -> str:
        first = [{"role": "system", "content": system}] if system else []
        return render_chat(tokenizer, [*first, {"role": "user", "content": _USER}])

    try:
        opening, _, closing = render(_SYSTEM).partition(_USER)
    except UsageError:  # it has no such role
        return []
    before, found, after = opening.partition(_SYSTEM)
    if not found:
        return []
    rows = [dict(row) for row in rows if isinstance(row, Mapping)]
    counts = Counter(filter(None, map(_stated, rows)))
    if after and not counts:
        texts = [_text(row, tokenizer) for row in rows]
        counts = _between(texts, before, after, closing) if after.strip() else _shared(texts, before, after, closing)
    common = [(text, count) for text, count in counts.most_common(round(1 / _FREQUENT)) if render(text) != render(None)]
    least = max(2, _FREQUENT * counts.total())
    return [text for place, (text, count) in enumerate(common) if place == 0 or count >= least]


def _reads_a_shared_iterator(stream: Any) -> bool:
    """One in a closure, a global or the class is not copied with the stream, so a copy would use it up."""
    members = [*vars(type(stream)).values(), *getattr(stream, "__dict__", {}).values()]
    scopes = [inspect.getclosurevars(each) for each in members if inspect.isfunction(each)]
    reachable = [*members, *(value for each in scopes for value in (*each.nonlocals.values(), *each.globals.values()))]
    own = list(getattr(stream, "__dict__", {}).values())
    return any(isinstance(each, Iterator) and not any(each is copied for copied in own) for each in reachable)


def _tokens_of(row: Mapping[str, Any]) -> list[int] | None:
    """The tokens of a tokenised row, or of a preference pair's chosen side."""
    row = with_new_columns(row)
    keys = ["input_ids"] if row.get("input_ids") is not None else ["prompt_ids", "chosen_ids", "completion_ids"]
    parts = [torch.as_tensor(row[key]).flatten().tolist() for key in keys if row.get(key) is not None]
    return [token for part in parts for token in part] if parts else None


def _is_chat(row: Any, chat_format: ChatFormat, collate: Callable[[list[Any]], Any] | None) -> bool:
    fields = dict(row) if isinstance(row, Mapping) else {"text": row}
    tokens = _tokens_of(fields)
    if tokens is None and collate is not None:
        with suppress(Exception):  # the trainer will say what is wrong, if it uses this collator at all
            tokens = _tokens_of(collate([row]))
    if tokens is not None and chat_format.is_recognisable:  # these count, in whatever form the row began
        return chat_format.is_chat(tokens)
    return any(chat_format.is_chat(value) if isinstance(value, str) else _is_turns(value) for value in fields.values())


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def _between(texts: list[str], before: str, after: str, closing: str = "") -> Counter[str]:
    """Of each packed row. What holds a `closing` spans turns, as where system and user have the same header."""
    opening, inside = (re.escape(before), f"(?:(?!{re.escape(before)}).)") if before else ("^", ".")
    pattern = re.compile(f"{opening}({inside}+?)(?={re.escape(after)})", re.DOTALL)
    end_of_turn = closing.strip()[: shared_length(closing.strip(), after.strip())]
    found = (each for text in texts for each in pattern.findall(text))
    return Counter(each for each in found if not (len(end_of_turn) > 1 and end_of_turn in each))


def _shared(texts: list[str], before: str, gap: str, closing: str) -> Counter[str]:
    """Gemma's template parts it from the user's words by a gap alone, so it shows only as a start that rows share."""
    counts = Counter[str]()
    for turn in _between(texts, before, closing) if closing else ():
        parts = turn.split(gap)
        counts.update(gap.join(parts[:count]) for count in range(len(parts) - 1, 0, -1))
    shared = {text: count for text, count in counts.items() if count > 1}
    parents = {(text.rpartition(gap)[0], count) for text, count in shared.items()}  # starts that always go on alike
    return Counter({text: count for text, count in shared.items() if (text, count) not in parents})


def _stated(row: Row) -> str | None:
    for column in ("messages", "conversations", "prompt", "chosen"):
        if isinstance(messages := row.get(column), list) and messages:
            with suppress(UsageError):
                first = standard_message(messages[0])
                return content_text(first) if first["role"] in SYSTEM_ROLES else None
    return None


def _text(row: Row, tokenizer: Any) -> str:
    tokens = _tokens_of(row)
    text = row.get("text") if tokens is None else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return text if isinstance(text, str) else ""
