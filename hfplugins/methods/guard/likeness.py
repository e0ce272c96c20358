"""Whether a request is of the probes' kind, by the starting model's own hidden states."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...distributed import ranks
from ...lm.batching import by_length, contiguous_head, padded, position_limit
from ...lm.tokenization import encode
from ...plugin import Host

FEWEST_PROBES = 2

_NEIGHBOURS = 3
_REACH = 1.2  # times a typical probe's distance from its neighbours
_READ_TOKENS, _BATCH_ROWS = 128, 16


class Likeness:
    """A request is like the probes if it lies about as near to some of them as they do to each other, or much
    nearer to one.

    Every rank must make the same calls, with the same weights as the first.
    """

    def __init__(self, host: Host, probes: Sequence[str]) -> None:
        self._probes = _embedded(host, probes)
        self._neighbours = min(_NEIGHBOURS, len(probes) - 1)
        apart = torch.cdist(self._probes, self._probes).fill_diagonal_(torch.inf)
        self._reach = _REACH * self._nearest(apart).median()

    def __call__(self, host: Host, requests: Sequence[str]) -> list[bool]:
        """A request's last paragraph counts too, as instructions or a document before it would hide it."""
        endings = [request.rpartition("\n\n")[2] for request in requests]
        texts = list(dict.fromkeys([*requests, *endings]))
        distances = torch.cdist(_embedded(host, texts), self._probes)
        near = (self._nearest(distances) <= self._reach) | (distances.amin(1) <= self._reach / 2)
        verdicts = dict(zip(texts, near.tolist(), strict=True))
        return [verdicts[request] or verdicts[ending] for request, ending in zip(requests, endings, strict=True)]

    def _nearest(self, distances: Tensor) -> Tensor:
        return distances.topk(self._neighbours, largest=False).values.mean(1)


def _embedded(host: Host, texts: Sequence[str]) -> Tensor:
    """The mean direction of each text's tokens at the middle layer, without a template, which all would share."""
    answerer, model = host.answerer, host.answerer.language_model
    most = min(_READ_TOKENS, position_limit(model.config) or _READ_TOKENS)
    # The first position draws the attention of all others, and is alike in every text. A line break takes it.
    rows = [encode(answerer.tokenizer, f"\n{text[: 16 * most]}", add_special_tokens=False)[:most] for text in texts]
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    found: dict[int, Tensor] = {}
    with answerer.running(), torch.no_grad(), contiguous_head(model):
        for own, _ in ranks.split_with_padding(by_length(rows, _BATCH_ROWS)):
            inputs = padded([rows[index] or [0] for index in own], host.answerer.device)
            layers = host.model(**inputs, output_hidden_states=True, use_cache=False, **options).hidden_states
            mask = inputs["attention_mask"][:, 1:, None]
            directions = F.normalize(layers[len(layers) // 2][:, 1:].float(), dim=2) * mask
            found.update(zip(own, (directions.sum(1) / mask.sum(1).clamp(min=1)).cpu(), strict=True))
    found = ranks.merge({index: vector.clone() for index, vector in found.items()})
    return torch.stack([found[index] for index in range(len(rows))])
