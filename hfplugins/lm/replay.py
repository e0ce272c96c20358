"""A model's own text with its next-token probabilities: sampling it, storing it, and a later model's KL from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..distributed.passes import generate_together
from ..errors import NonFiniteError
from .batching import contiguous_head, inner_model, padded
from .generation import neutral_generation_config
from .logprobs import Pair, continuation_logits, shared_logits
from .tokenization import Tokens

KEPT_TOKENS = 32
_NEVER = -1e4  # the log-probability of a barred token, as 0 * inf would be NaN

Table = dict[str, Tensor]


class ReplayRow(NamedTuple):
    prompt: Tokens
    answer: Tokens  # with the token that ended it, unless it was cut
    likeliest: Tensor  # [answer token, KEPT_TOKENS]
    logprobs: Tensor  # [answer token, KEPT_TOKENS + 1], of those tokens and then of all the others together

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)

    def part(self, start: int, end: int) -> "ReplayRow":
        """Of the answer. What comes before joins the prompt."""
        kept = (each[start:end].clone() for each in (self.likeliest, self.logprobs))
        return ReplayRow(self.prompt + self.answer[:start], self.answer[start:end], *kept)


@torch.no_grad()
def sample(
    model: Any,
    prompts: Sequence[Tokens],
    seeds: Sequence[int],
    max_new_tokens: int,
    stops: Sequence[int],
    *,
    device: torch.device,
    min_new_tokens: int = 0,
    greedy: bool = False,
) -> list[ReplayRow]:
    """One batch, from the model's whole distribution. Every rank must call, as the model may be sharded.

    A row's tokens depend on its seed, and not on the rest of its batch. `greedy` is a temperature of 0, also for
    the kept probabilities, which makes the KL a cross-entropy.
    """
    inner = inner_model(model)
    recorder = _Recorder(seeds, max_new_tokens, stops, min_new_tokens, greedy)
    settings = {"max_new_tokens": max_new_tokens, "eos_token_id": list(stops) or None, "pad_token_id": prompts[0][0]}
    with contiguous_head(inner):
        generate_together(
            model,
            **padded(prompts, device, filler=prompts[0][0], left=True),
            generation_config=neutral_generation_config(inner, **settings),
            logits_processor=LogitsProcessorList([recorder]),
        )
    tokens, likeliest, logprobs = (torch.stack(each, 1).cpu() for each in zip(*recorder.steps, strict=True))
    if logprobs.isnan().any():
        raise NonFiniteError("The starting model's logits are not finite. Load it as fp32 or bf16.")
    rows = []
    for index, (prompt, answer) in enumerate(zip(prompts, tokens.tolist(), strict=True)):
        end = next((place + 1 for place, token in enumerate(answer) if token in stops), len(answer))
        rows.append(ReplayRow(prompt, answer[:end], likeliest[index, :end].clone(), logprobs[index, :end].clone()))
    return rows


@torch.no_grad()
def recorded(model: Any, pairs: Sequence[Pair]) -> list[ReplayRow]:
    """Given answers with the model's probabilities along them."""
    logits, lengths = shared_logits(model, pairs).float(), [len(answer) for _, answer in pairs]
    likeliest = _likeliest(logits)
    kept = (each.cpu().split(lengths) for each in (likeliest.int(), _bucketed(logits, likeliest)))
    return [ReplayRow(*pair, *own) for pair, *own in zip(pairs, *kept, strict=True)]


def kl_from(rows: Sequence[ReplayRow], model: Any, logits_of: Callable[..., Tensor] = continuation_logits) -> Tensor:
    """[row]: the mean over its answer of KL(kept ‖ model), with the tokens that were not kept as one. One pass."""
    logits = logits_of(model, [(row.prompt, row.answer) for row in rows])
    kept = torch.cat([row.logprobs for row in rows]).to(logits.device)
    present = _bucketed(logits.float(), torch.cat([row.likeliest for row in rows]).to(logits.device, torch.long))
    terms = (kept.exp() * (kept - present)).sum(1)
    return torch.stack([own.mean() for own in terms.split([len(row.answer) for row in rows])])


def to_table(rows: Sequence[ReplayRow]) -> Table:
    return {
        "lengths": torch.tensor([[len(row.prompt), len(row.answer)] for row in rows], dtype=torch.int32),
        "tokens": torch.tensor([token for row in rows for token in (*row.prompt, *row.answer)], dtype=torch.int32),
        "likeliest": torch.cat([row.likeliest for row in rows]),
        "logprobs": torch.cat([row.logprobs for row in rows]),
    }


def from_table(table: Mapping[str, Tensor]) -> list[ReplayRow]:
    texts = [part.tolist() for part in table["tokens"].split(table["lengths"].flatten().tolist())]
    kept = (table[name].split(table["lengths"][:, 1].tolist()) for name in ("likeliest", "logprobs"))
    return list(map(ReplayRow, texts[::2], texts[1::2], *kept))


def _likeliest(logits: Tensor) -> Tensor:
    return logits.topk(min(KEPT_TOKENS, logits.size(1) - 1)).indices


def _bucketed(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probabilities of `tokens` and of the rest. `log(1 - sum(p))` would be NaN on a confident token."""
    rest = logits.scatter(1, tokens, torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, tokens), rest], 1).log_softmax(1).clamp(min=_NEVER)


class _Recorder(LogitsProcessor):
    """Notes the raw distribution, draws each row's token, and leaves a greedy search no other choice."""

    def __init__(
        self, seeds: Sequence[int], max_new_tokens: int, stops: Sequence[int], min_new_tokens: int, greedy: bool
    ) -> None:
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []
        self._uniform = torch.stack(
            [torch.rand(max_new_tokens, generator=torch.Generator().manual_seed(s)) for s in seeds]
        )
        self._stops, self._min_new_tokens, self._greedy = list(stops), min_new_tokens, greedy

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        step, logits = len(self.steps), scores.float()
        if self._greedy and not logits.isnan().any():  # or `sample` could not report that
            logits = torch.full_like(logits, _NEVER).scatter_(1, logits.argmax(1, keepdim=True), 0.0)
        likeliest = _likeliest(logits)
        logprobs, weights = _bucketed(logits, likeliest), logits.softmax(1)
        if step < self._min_new_tokens:
            weights[:, self._stops] = 0
        bounds = weights.cumsum(1)
        drawn = self._uniform[:, step, None].to(bounds.device) * bounds[:, -1:]
        tokens = torch.searchsorted(bounds, drawn, right=True).clamp(max=bounds.size(1) - 1)
        self.steps.append((tokens[:, 0], likeliest.int(), logprobs))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)
