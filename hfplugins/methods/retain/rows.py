"""Making as many rows as a run will draw: invented ones, and answers to the user's prompts."""

import random
from collections.abc import Sequence

from ...distributed import ranks
from ...isolation import derive_seed
from ...lm.batching import batched
from ...lm.replay import ReplayRow
from ...lm.tokenization import Tokens
from ...plugin import Host
from .cache import RowCache
from .teacher import BATCH_ROWS, Teacher

_MOST_ANSWERS = 4  # to one prompt of the user's
_LEAST_YIELD = 4  # one sampled row in so many must be new, or the model has no more to say


class Inventor:
    """The rows come in a fixed order, whatever the number of ranks and whatever is in the cache."""

    def __init__(self, host: Host, teacher: Teacher) -> None:
        self._host, self._teacher = host, teacher
        settings = [host.distillation.precision, *teacher.describe()]
        self._cache = RowCache(host.model, host.answerer.language_model.config, settings)
        self._batches: dict[int, list[ReplayRow]] = {}

    def first(self, count: int) -> list[ReplayRow]:
        """So many distinct rows, or as many as the model has."""
        most = -(-count // BATCH_ROWS) * _LEAST_YIELD
        with self._host.distillation.progress("Inventing rows to replay", count) as progress:
            while len(rows := self._distinct()) < count and len(self._batches) < most:
                progress.update(len(rows) - progress.n)
                self._extend()
            progress.update(count - progress.n)
        return rows[:count] if len(rows) >= count else self._distinct(most)

    def _extend(self) -> None:
        """By a cached batch, or else by one from each rank."""
        number = len(self._batches)
        if (cached := self._cache.read(number)) is not None:
            self._batches[number] = cached
            return
        own = number + ranks.rank()
        for number, rows in sorted(ranks.merge({own: self._teacher.invent(own)}).items()):
            self._batches[number] = rows
            self._cache.write(number, rows)

    def _distinct(self, batches: int | None = None) -> list[ReplayRow]:
        """By their prompt, or in plain text by their beginning. A batch is shuffled, since it goes by situation."""
        found: dict[tuple[int, ...], ReplayRow] = {}
        for number, rows in list(self._batches.items())[:batches]:
            for row in random.Random(number).sample(rows, len(rows)):
                found.setdefault((*row.prompt, *row.answer[: 0 if self._teacher.chats else 8]), row)
        return list(found.values())


def answered(host: Host, teacher: Teacher, prompts: Sequence[Tokens], count: int, declined: bool) -> list[ReplayRow]:
    """Up to `count` answers, to prompts from all over the list. If they are `declined`, one refusal to each."""
    order = random.Random(derive_seed(host.distillation.seed, "prompts")).sample(range(len(prompts)), len(prompts))
    keys = [(index, turn) for turn in range(1 if declined else _MOST_ANSWERS) for index in order][:count]
    batches = batched(sorted(keys, key=lambda key: len(prompts[key[0]])), BATCH_ROWS)
    rows: dict[tuple[int, int], list[ReplayRow]] = {}
    with host.distillation.progress("Answering prompts to replay", len(keys)) as progress:
        for own, counts in ranks.split_with_padding(batches):
            asked, names = [prompts[index] for index, _ in own], [("prompt", key) for key in own]
            made = teacher.refuse(asked) if declined else [[row] for row in teacher.answer(asked, names)]
            rows |= ranks.merge(dict(zip(own, made, strict=True)) if counts else {})
            progress.update(len(rows) - progress.n)
    return [row for key in keys for row in rows[key]]
