"""Batched sampling in which a row's tokens depend on its seed, and not on the rest of its batch."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..compat import CACHE
from ..errors import NonFiniteError, UsageError
from .logprobs import token_logprobs
from .tokenization import Tokens

Continues = Callable[[int, Tokens], bool]  # asked after each token, with the row's number and its new tokens


class Settings(Protocol):
    """The fields of a config that say how to sample. They mean what they do to `generate`."""

    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    min_new_tokens: int
    max_new_tokens: int


class Prompt(NamedTuple):
    """A context, and the `scored` tokens whose likelihood is wanted, from position `start` on."""

    tokens: Tokens
    start: int = 0
    scored: Sequence[int] = ()


class Sampler:
    """A batch of prompts after its prefill, which reads each distinct one once and also gives their mean `nlls`."""

    def __init__(self, model: Any, prompts: Sequence[Prompt]) -> None:
        self._model, self._cache = model, None
        distinct: dict[tuple[int, ...], int] = {}
        owners = [distinct.setdefault(tuple(prompt.tokens), len(distinct)) for prompt in prompts]
        padded = pad_sequence(list(map(torch.tensor, distinct)), True, -1, "left").to(model.device)
        # The padding repeats a token of its row, so that the repetition penalty is the same with it.
        self._tokens, self._mask = padded.where(padded >= 0, padded[:, -1:]), (padded >= 0).long()
        tails = [len(prompt.tokens) - prompt.start + 1 if prompt.scored else 1 for prompt in prompts]
        logits = self._run(self._tokens, max(tails))
        self.nlls = [
            -token_logprobs(logits[owner, -tail:][: len(prompt.scored)], prompt.scored).mean().item()
            if prompt.scored
            else torch.nan
            for owner, tail, prompt in zip(owners, tails, prompts, strict=True)
        ]
        self._logits = logits[owners, -1]
        self._keep(owners)

    def sample(
        self, seeds: Sequence[int], args: Settings, ends: Sequence[int], continues: Continues | None = None
    ) -> list[Tokens]:
        """The new tokens of each prompt, with the one of `ends` that ended them. A finished row leaves the batch."""
        continues = continues or (lambda row, tokens: tokens[-1] not in ends and len(tokens) < args.max_new_tokens)
        generators, active = [torch.Generator().manual_seed(seed) for seed in seeds], list(range(len(seeds)))
        new: list[Tokens] = [[] for _ in seeds]
        for step in count():
            if (drawn := step % args.max_new_tokens) == 0:  # only reasoning needs more than the first of these
                draws = [torch.rand(args.max_new_tokens, generator=generator) for generator in generators]
                uniform = torch.stack(draws).to(self._logits.device)
            logits = self._logits if step == 0 else self._run(self._tokens[:, -1:], 1)[:, 0]
            barred = ends if step < args.min_new_tokens else ()
            tokens = _draw(*distribution(logits, self._tokens, barred, args), uniform[active, drawn])
            self._tokens = torch.cat([self._tokens, tokens[:, None].to(self._tokens.device)], 1)
            self._mask = torch.cat([self._mask, torch.ones_like(self._mask[:, :1])], 1)
            for row, token in zip(active, tokens.tolist(), strict=True):
                new[row].append(token)
            if not (places := [place for place, row in enumerate(active) if continues(row, new[row])]):
                break
            self._keep(places)
            active = [active[place] for place in places]
        return new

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

    def _keep(self, rows: list[int]) -> None:
        if rows != list(range(len(self._tokens))):
            self._tokens, self._mask = self._tokens[rows], self._mask[rows]
            self._cache.reorder_cache(torch.tensor(rows))  # type: ignore[attr-defined]


def distribution(logits: Tensor, seen: Tensor, barred: Sequence[int], args: Settings) -> tuple[Tensor, Tensor]:
    """The likeliest tokens and their weights, as `generate` would have them. Only the top k are sorted."""
    logits, seen = logits.to(torch.float32, copy=True), seen.to(logits.device)
    own = logits.gather(1, seen)
    logits.scatter_(1, seen, torch.where(own < 0, own * args.repetition_penalty, own / args.repetition_penalty))
    logits[:, list(barred)] = -torch.inf
    top, tokens = logits.topk(min(args.top_k or logits.size(1), logits.size(1)))
    weights = (top / args.temperature).softmax(1)
    if not weights.isfinite().all():
        raise NonFiniteError("A model's logits are not finite. Lower `learning_rate`, or avoid fp16.")
    return tokens, weights * (weights.cumsum(1) - weights < args.top_p)


def _draw(tokens: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    bounds = weights.cumsum(1)
    return tokens.gather(1, torch.searchsorted(bounds, uniform[:, None] * bounds[:, -1:]))[:, 0]
