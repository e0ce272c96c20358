"""Greedy replies to many prompts, with no padding and no waiting: a finished row's place goes to the next prompt."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from ..compat import CACHE
from ..distributed import ranks
from ..distributed.passes import is_sharded
from ..isolation import eval_mode
from .adapters import is_plain_lora
from .batching import Tree, by_length, inner_model, is_packable, position_limit
from .cpu_kernels import onednn_linears
from .generation import generate, reasoning_budget
from .prefix_cache import Prefix, attention_masks, prefill
from .reasoning import Reply, ReplyReader
from .tokenization import Tokens

_TREE_TOKENS = 512  # attention is paid for over a whole tree, and a new one repeats what its prompts share
_POSITIONS = 512  # that each row of a batch may have. Beyond that no new row joins, so long reasoning has few
_GROWTH = 64  # positions that the cache gains at a time

_Begun = tuple[int, int, Prefix]  # a prompt's index, its reply's first token, and its cache


def generate_each(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Tokens],
    limits: Sequence[int],
    done: Callable[[int, Reply], None],
    *,
    stops: Collection[int],
    batch_size: int,
    device: torch.device | None = None,
) -> None:
    """The replies of `generate`, each handed to `done` with its index as soon as it is whole. This rank works alone.

    `limits` has each prompt's `max_new_tokens`. The batch is halved if memory runs out.
    """
    left = dict.fromkeys(range(len(prompts)))

    def keep(places: list[int], index: int, reply: Reply) -> None:
        del left[places[index]]
        done(places[index], reply)

    while places := list(left):
        own = [prompts[place] for place in places], [limits[place] for place in places]
        try:
            _generate(model, tokenizer, *own, partial(keep, places), stops, min(batch_size, len(places)), device)
        except torch.OutOfMemoryError:
            if not (batch_size := batch_size // 2):
                raise


@torch.no_grad()
def _generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Tokens],
    limits: Sequence[int],
    done: Callable[[int, Reply], None],
    stops: Collection[int],
    batch_size: int,
    device: torch.device | None,
) -> None:
    """A model whose cache may be of another kind gets padded batches."""
    inner = inner_model(model)
    if not (is_packable(inner) and _runs_without_wrapper(model)):
        for limit, own in _by_limit(limits):
            for batch in by_length([prompts[index] for index in own], batch_size):
                rows = [prompts[own[place]] for place in batch]
                options: dict[str, Any] = {"batch_size": batch_size, "device": device, "eos_token_id": [*stops] or None}
                for place, reply in zip(batch, generate(model, tokenizer, rows, limit, **options), strict=True):
                    done(own[place], reply)
        return
    readers, positions = [ReplyReader(tokenizer, prompt, stops) for prompt in prompts], position_limit(inner.config)

    def goes_on(index: int, token: int) -> bool:
        reader, limit = readers[index], limits[index]
        budget = reasoning_budget(positions, len(prompts[index]) + limit)
        reader.read(token)
        if is_done := reader.is_done(limit, budget):
            done(index, reader.reply(limit))
        return not is_done

    with eval_mode(model), onednn_linears(model):
        # Short answers go last, so that the batch is not kept waiting for a few long ones. Neighbours in sorted order
        # share their system prompt and tools.
        order = sorted(range(len(prompts)), key=lambda index: (-limits[index], prompts[index]))
        _decode(inner, _begun(inner, prompts, order), batch_size, goes_on)


def generate_on_all_ranks(
    model: Any, tokenizer: Any, prompts: Sequence[Tokens], limits: Sequence[int], stops: Collection[int], **options: Any
) -> list[Reply]:
    """Every rank must call, and gets all replies. A sharded model needs the ranks in step, and so padded batches."""
    replies: dict[int, Reply] = {}
    if is_sharded(model):
        options |= {"distributed": True, "eos_token_id": [*stops] or None}
        for limit, own in _by_limit(limits):
            replies |= zip(own, generate(model, tokenizer, [prompts[i] for i in own], limit, **options), strict=True)
    else:
        with ranks.failing_together():
            own_replies: dict[int, Reply] = {}
            share = ranks.split(prompts), ranks.split(limits)
            generate_each(model, tokenizer, *share, own_replies.__setitem__, stops=stops, **options)
        replies = ranks.merge({ranks.split(range(len(prompts)))[at]: reply for at, reply in own_replies.items()})
    return [replies[index] for index in range(len(prompts))]


def _by_limit(limits: Sequence[int]) -> list[tuple[int, list[int]]]:
    return [(limit, [index for index, own in enumerate(limits) if own == limit]) for limit in sorted(set(limits))]


def _runs_without_wrapper(model: Any) -> bool:
    return is_plain_lora(model.active_peft_config) if isinstance(model, PeftModel) else model is inner_model(model)


def _decode(model: Any, prompts: Iterator[_Begun], batch_size: int, goes_on: Callable[[int, int], bool]) -> None:
    waiting = (begun for begun in prompts if goes_on(*begun[:2]))
    cache, indices, tokens = _Slots(batch_size), list[int](), list[int]()
    while True:
        while cache.has_room and (begun := next(waiting, None)):
            indices.append(begun[0])
            tokens.append(begun[1])
            cache.add(begun[2])
        if not indices:
            return
        positions = cache.advance(model.device)
        distances = positions[:, None] - torch.arange(cache.width, device=model.device)
        logits = model(
            input_ids=torch.tensor(tokens, device=model.device)[:, None],
            position_ids=positions[:, None],
            attention_mask=attention_masks(model, distances[:, None] >= 0, distances[:, None]),
            use_cache=True,
            **{CACHE: cache},
        ).logits
        tokens = logits[:, -1].argmax(-1).tolist()
        for slot in reversed(range(len(indices))):
            if not goes_on(indices[slot], tokens[slot]):
                indices[slot], tokens[slot] = indices[-1], tokens[-1]
                del indices[-1], tokens[-1]
                cache.remove(slot)


def _begun(model: Any, prompts: Sequence[Tokens], order: Sequence[int]) -> Iterator[_Begun]:
    tree, start = Tree(), 0
    for end, index in enumerate(order, 1):
        tree.add(prompts[index], [0])
        if end == len(order) or len(tree) >= _TREE_TOKENS + len(prompts[order[start]]):
            for own, (logits, prefix) in zip(order[start:end], prefill(model, tree), strict=True):
                yield own, int(logits.argmax()), prefix
            tree, start = Tree(), end


class _Slots(DynamicCache):
    """A cache whose rows each have their own length, and are written in place. Those in use come first."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._lengths = size, list[int]()
        self._states: list[Tensor] = []  # each layer's keys, then its values: [slot, head, position, head size]

    @property
    def width(self) -> int:
        return max(self._lengths)

    @property
    def has_room(self) -> bool:
        return not self._lengths or len(self._lengths) < self._rows_at(self.width + _GROWTH)

    def add(self, prefix: Prefix) -> None:
        given, slot = [states[0] for layer in prefix for states in layer], len(self._lengths)
        self._states = self._states or [each.new_zeros(0, len(each), 0, each.size(2)) for each in given]
        self._lengths.append(length := given[0].size(1))
        self._make_room()
        for states, own in zip(self._states, given, strict=True):
            states[slot, :, :length] = own
            states[slot, :, length:] = 0  # a mask does not hide a NaN that the slot's last row left

    def remove(self, slot: int) -> None:
        """The last row moves into its place."""
        last = len(self._lengths) - 1
        for states in self._states if slot < last else ():
            states[slot] = states[last]
        self._lengths[slot] = self._lengths[last]
        self._lengths.pop()

    def advance(self, device: torch.device) -> Tensor:
        """Lengthen every row by a token, and return those tokens' positions."""
        self._positions = torch.tensor(self._lengths, device=device)
        self._rows = torch.arange(len(self._lengths), device=device)
        self._lengths = [length + 1 for length in self._lengths]
        self._make_room()
        return self._positions

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        pair, rows, positions = self._states[2 * layer : 2 * layer + 2], self._rows, self._positions
        for states, new in zip(pair, (keys, values), strict=True):
            states[rows.to(new.device), :, positions.to(new.device)] = new[:, :, 0].to(states.dtype)
        return tuple(states[: len(rows), :, : self.width] for states in pair)

    def _rows_at(self, width: int) -> int:
        return min(self._size, self._size * _POSITIONS // width)

    def _make_room(self) -> None:
        rows, _, width, _ = self._states[0].shape
        if len(self._lengths) > rows or self.width > width:
            wanted = max(len(self._lengths), self._rows_at(self.width))
            change = (0, 0, 0, self.width + _GROWTH - width, 0, 0, 0, wanted - rows)
            for place, states in enumerate(self._states):  # one by one, so that no second cache is held
                self._states[place] = pad(states, change)
