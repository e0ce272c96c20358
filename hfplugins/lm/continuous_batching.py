"""Greedy replies to many prompts, with no padding and no waiting: a finished row's place goes to the next prompt."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from ..distributed import ranks
from ..distributed.passes import is_sharded
from ..isolation import eval_mode
from .batching import by_length, inner_model, position_limit
from .cpu_kernels import onednn_linears
from .decoding import decode, has_slots
from .generation import generate, reasoning_budget
from .prefix_store import Stream
from .reasoning import Reply, ReplyReader
from .tokenization import Tokens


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
    if not has_slots(model):
        for limit, own in _by_limit(limits):
            for batch in by_length([prompts[index] for index in own], batch_size):
                rows = [prompts[own[place]] for place in batch]
                options: dict[str, Any] = {"batch_size": batch_size, "device": device, "eos_token_id": [*stops] or None}
                for place, reply in zip(batch, generate(model, tokenizer, rows, limit, **options), strict=True):
                    done(own[place], reply)
        return
    readers = [ReplyReader(tokenizer, prompt, stops) for prompt in prompts]
    positions = position_limit(inner_model(model).config)
    # Short answers go last, so that the batch is not kept waiting for a few long ones. Neighbours in sorted order
    # share their system prompt and tools.
    order = sorted(range(len(prompts)), key=lambda index: (-limits[index], prompts[index]))

    def goes_on(stream: Stream) -> bool:
        index = order[stream.index]
        reader, limit = readers[index], limits[index]
        budget = reasoning_budget(positions, len(prompts[index]) + limit)
        reader.read(stream.new[-1])
        if is_done := reader.is_done(limit, budget):
            done(index, reader.reply(limit))
        return not is_done

    with eval_mode(model), onednn_linears(model):
        streams = [Stream(prompts[index]) for index in order]
        decode(model, streams, lambda rows, logits: logits.argmax(1).tolist(), goes_on, batch_size)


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
