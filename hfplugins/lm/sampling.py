"""Batched sampling in which a row's tokens depend on its seed, and not on the rest of its batch."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..errors import NonFiniteError
from .logprobs import token_logprobs
from .prefix_store import Stream

_BLOCK = 64  # tokens of the vocabulary that are passed over together if their best is not among the best


class Settings(Protocol):
    """The fields of a config that say how to sample. They mean what they do to `generate`."""

    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    min_new_tokens: int
    max_new_tokens: int


class Sampler:
    """Chooses tokens for `decode`, for these streams in this order. `scores` also fills in their `logprobs`."""

    def __init__(
        self, streams: Sequence[Stream], seeds: Sequence[int], args: Settings, ends: Sequence[int], scores: bool = False
    ) -> None:
        self._args, self._ends, self._scores = args, ends, scores
        self._uniforms = [_uniforms(seed, args.max_new_tokens) for seed in seeds]
        # For the repetition penalty. The padding repeats a token of its row, so that it changes nothing.
        width = max((len(stream.prompt) for stream in streams), default=0)
        self._seen = torch.tensor([each.prompt + each.prompt[:1] * (width - len(each.prompt)) for each in streams])

    def __call__(self, rows: list[Stream], logits: Tensor) -> list[int]:
        args, device = self._args, logits.device
        places = [(row.index, len(row.prompt) + len(row.new)) for row in rows]
        indices, lengths = torch.tensor(places, device=device).T
        self._seen = self._seen.to(device)
        if max(length for _, length in places) >= self._seen.size(1):
            self._seen = torch.cat([self._seen, self._seen[:, :1].expand(-1, args.max_new_tokens)], 1)
        barred = [self._ends if len(row.new) < args.min_new_tokens else () for row in rows]
        uniform = torch.tensor([next(self._uniforms[row.index]) for row in rows], dtype=torch.float32, device=device)
        self._seen[indices, lengths] = tokens = _draw(*distribution(logits, self._seen[indices], barred, args), uniform)
        if self._scores:
            for row, logprob in zip(rows, token_logprobs(logits, tokens).tolist(), strict=True):
                row.logprobs.append(logprob)
        return tokens.tolist()


def distribution(
    logits: Tensor, seen: Tensor, barred: Sequence[Sequence[int]], args: Settings
) -> tuple[Tensor, Tensor]:
    """The likeliest tokens and their weights, as `generate` would have them. `barred` has tokens for each row."""
    logits = logits.to(torch.float32, copy=True)
    own = logits.gather(1, seen)
    logits.scatter_(1, seen, torch.where(own < 0, own * args.repetition_penalty, own / args.repetition_penalty))
    if places := [(row, token) for row, tokens in enumerate(barred) for token in tokens]:
        logits[tuple(torch.tensor(places).T)] = -torch.inf
    top, tokens = _top(logits, min(args.top_k or logits.size(1), logits.size(1)))
    weights = (top / args.temperature).softmax(1)
    if not weights.isfinite().all():
        raise NonFiniteError("A model's logits are not finite. Lower `learning_rate`, or avoid fp16.")
    return tokens, weights * (weights.cumsum(1) - weights < args.top_p)


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which need only look in the `count` blocks with the highest maxima, and after the last whole block."""
    whole = logits.size(1) // _BLOCK
    if count >= whole:
        return logits.topk(count)
    blocks = logits[:, : whole * _BLOCK].unflatten(1, (whole, _BLOCK)).amax(2).topk(count).indices
    inside = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)
    rest = torch.arange(whole * _BLOCK, logits.size(1), device=logits.device)
    tokens = torch.cat([inside, rest.expand(len(logits), -1)], 1)
    top, places = logits.gather(1, tokens).topk(count)
    return top, tokens.gather(1, places)


def _uniforms(seed: int, count: int) -> Iterator[float]:
    generator = torch.Generator().manual_seed(seed)
    while True:  # only reasoning needs more than the first `count`
        yield from torch.rand(count, generator=generator).tolist()


def _draw(tokens: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    bounds = weights.cumsum(1)
    return tokens.gather(1, torch.searchsorted(bounds, uniform[:, None] * bounds[:, -1:]))[:, 0]
