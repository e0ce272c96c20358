"""The loop that generates a token at a time. A finished row leaves the batch, and what prompts share is read once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from ..compat import CACHE
from ..errors import UsageError
from .adapters import is_plain_lora
from .batching import by_length, inner_model, is_packable, padded
from .logprobs import token_logprobs
from .prefix_cache import attention_masks
from .prefix_store import PrefixStore, Stream

_POSITIONS = 512  # that each row of a batch may have. Beyond that no new row joins, so long reasoning has few
_GROWTH = 32  # positions that the cache gains at a time

Choose = Callable[[list[Stream], Tensor], list[int]]  # the next token of each stream, from its logits


def decode(
    model: Any,
    streams: Sequence[Stream],
    choose: Choose | None,
    goes_on: Callable[[Stream], bool],
    batch_size: int,
    store: PrefixStore | None = None,
) -> None:
    """Give each stream its `index`, its `nll` and its `new` tokens, after each of which `goes_on` is asked.

    Put prompts that begin alike next to each other. Without `choose` nothing is generated. A `store` carries what the
    model has read and said from one call to the next.
    """
    for index, stream in enumerate(streams):
        stream.index = index
    batch: _Slots | _Padded
    if has_slots(model):
        batch = _Slots(inner_model(model), streams, batch_size, PrefixStore() if store is None else store)
    else:
        batch = _Padded(model, streams, batch_size)
    while rows := batch.fill():
        if choose is not None:
            for stream, token in zip(rows, choose(rows, batch.step()), strict=True):
                stream.new.append(token)
        batch.keep([place for place, stream in enumerate(rows) if choose is not None and goes_on(stream)])


def has_slots(model: Any) -> bool:
    """Whether its cache is plain keys and values, and it runs without its wrapper. Otherwise batches are padded."""
    inner = inner_model(model)
    is_bare = is_plain_lora(model.active_peft_config) if isinstance(model, PeftModel) else model is inner
    return is_packable(inner) and is_bare


class _Slots(DynamicCache):
    """A batch whose rows each have their own length and are written in place. A free slot goes to the next prompt."""

    def __init__(self, model: Any, streams: Sequence[Stream], size: int, store: PrefixStore) -> None:
        super().__init__()
        self._model, self._size, self._count, self._store = model, size, len(streams), store
        self._passes, self._ready = store.read(model, streams), list[tuple[Stream, list[int]]]()
        self._rows: list[Stream] = []
        self._states: list[Tensor] = []  # each layer's keys, then its values: [slot, head, position, head size]
        self._first_width = max((len(stream.prompt) for stream in streams[:size]), default=0)  # spares growing

    def fill(self) -> list[Stream]:
        while self._has_room() and (ready := self._ready or next(self._passes, [])):
            first, paths = len(self._rows), list[list[int]]()
            while len(paths) < len(ready) and self._has_room():
                stream, path = ready[len(paths)]
                self._rows.append(stream)
                paths.append(path)
            self._ready = ready[len(paths) :]
            self._load(first, paths)
        return self._rows

    def step(self) -> Tensor:
        device, self._width = self._model.device, self._longest()
        self._make_room()
        last = [((row.new or row.prompt)[-1], len(row.prompt) + len(row.new) - 1) for row in self._rows]
        tokens, self._positions = torch.tensor(last, device=device).T.contiguous()
        self._slots = torch.arange(len(last), device=device)
        distances = (self._positions[:, None] - torch.arange(self._width, device=device))[:, None]
        return self._model(
            input_ids=tokens[:, None],
            position_ids=self._positions[:, None],
            attention_mask=attention_masks(self._model, distances >= 0, distances),
            use_cache=True,
            **{CACHE: self},
        ).logits[:, -1]

    def keep(self, places: list[int]) -> None:
        """The last rows move into the slots of those that leave."""
        leaving = {slot: row for slot, row in enumerate(self._rows) if slot not in places}
        if leaving:
            self._store.remember(leaving, self._states)
        for slot, last in zip(leaving, reversed(places), strict=False):
            if slot < last:
                self._rows[slot] = self._rows[last]
                for states in self._states:
                    states[slot] = states[last]
        del self._rows[len(places) :]

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        pair = [states[: len(self._rows)] for states in self._states[2 * layer : 2 * layer + 2]]
        for states, new in zip(pair, (keys, values), strict=True):
            states[self._slots.to(new.device), :, self._positions.to(new.device)] = new[:, :, 0].to(states.dtype)
        return tuple(states[:, :, : self._width] for states in pair)

    def _load(self, first: int, paths: list[list[int]]) -> None:
        """A slot ends in the root's zeros, since a mask does not hide a NaN that its last row left."""
        if not self._states:
            width = max(self._longest(), min(self._first_width, _POSITIONS))
            rows, stored = max(len(self._rows), self._rows_at(width)), self._store.states
            self._states = [each.new_empty(rows, len(each), width + _GROWTH, each.size(2)) for each in stored]
        self._make_room()
        nodes = [path + [0] * (self._states[0].size(2) - len(path)) for path in paths]
        self._store.copy_to([states[first : len(self._rows)] for states in self._states], nodes)

    def _longest(self) -> int:
        return max(len(row.prompt) + len(row.new) for row in self._rows)

    def _has_room(self) -> bool:
        return not self._rows or len(self._rows) < self._rows_at(self._longest() + _GROWTH)

    def _rows_at(self, width: int) -> int:
        return min(self._count, self._size, self._size * _POSITIONS // width)

    def _make_room(self) -> None:
        (rows, _, width, _), longest = self._states[0].shape, self._longest()
        if len(self._rows) > rows or longest > width:
            wanted = max(len(self._rows), self._rows_at(longest))
            change = (0, 0, 0, longest + _GROWTH - width, 0, 0, 0, wanted - rows)
            for place, states in enumerate(self._states):  # one by one, so that no second cache is held
                self._states[place] = pad(states, change)


class _Padded:
    """A batch on the model's own cache, padded on the left. The next prompts wait until all its rows have left."""

    def __init__(self, model: Any, streams: Sequence[Stream], size: int) -> None:
        self._model, self._rows = model, list[Stream]()
        self._batches = ([streams[at] for at in own] for own in by_length([each.prompt for each in streams], size))

    def fill(self) -> list[Stream]:
        if not self._rows and (rows := next(self._batches, None)):
            distinct: dict[tuple[int, ...], int] = {}
            owners = [distinct.setdefault(tuple(row.prompt), len(distinct)) for row in rows]
            inputs = padded(list(distinct), self._model.device, left=True)
            self._rows, self._mask, self._cache = rows, inputs["attention_mask"], None
            tails = [len(row.prompt) - row.start + 1 if row.scored else 1 for row in rows]
            logits = self._run(inputs["input_ids"], max(tails))
            for owner, tail, row in zip(owners, tails, rows, strict=True):
                if row.scored:
                    row.nll = -token_logprobs(logits[owner, -tail:][: len(row.scored)], row.scored).mean().item()
            self._first_logits = logits[owners, -1]
            self._select(owners)
        return self._rows

    def step(self) -> Tensor:
        if not self._rows[0].new:
            return self._first_logits
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._run(torch.tensor([row.new[-1:] for row in self._rows], device=self._mask.device), 1)[:, 0]

    def keep(self, places: list[int]) -> None:
        self._rows = [self._rows[place] for place in places]
        if places:
            self._select(places)

    def _run(self, tokens: Tensor, kept: int) -> Tensor:
        outputs = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.size(1) :],
            use_cache=True,
            logits_to_keep=kept,
            **{CACHE: self._cache},
        )
        self._cache = outputs.get(CACHE)
        if self._cache is None:
            raise UsageError(f"Cannot sample from {type(self._model).__name__}: it returns no `cache`.")
        return outputs.logits

    def _select(self, rows: list[int]) -> None:
        if rows != list(range(len(self._mask))):
            self._mask = self._mask[rows]
            self._cache.reorder_cache(torch.tensor(rows))  # type: ignore[attr-defined]
