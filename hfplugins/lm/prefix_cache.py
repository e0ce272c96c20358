"""Passes of the language model over one cache, with many sequences packed into one row."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..compat import CACHE
from . import prefix_attention
from .batching import Tree, attention_bias, is_spread
from .last_layer import last_layer_at
from .logprobs import Pair, token_logprobs
from .prefix_attention import Prefix, PrefixAttention
from .tokenization import Tokens


def embed(model: Any, tokens: Tokens) -> Tensor:
    return model.get_input_embeddings()(torch.tensor(tokens, device=model.device))


def prefix_of(model: Any, embeddings: Tensor) -> Prefix:
    """The model's cache of these embeddings."""
    cache = DynamicCache()  # without a config it keeps every position, also of a sliding-window layer
    model(inputs_embeds=embeddings[None], use_cache=True, logits_to_keep=1, **{CACHE: cache})
    return [(layer.keys, layer.values) for layer in cache.layers]


def sliding_window(model: Any) -> int | None:
    """How many positions the model's sliding-window layers see, if it has any."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or "sliding_attention" in kinds else None


def attention_masks(model: Any, visible: Tensor, distances: Tensor) -> Tensor | dict[str, Tensor]:
    """As `attention_bias`, with any sliding window. `distances` says how far each key is behind each query."""
    if not (window := sliding_window(model)):
        return attention_bias(visible, model.dtype)
    near = attention_bias(visible & (distances < window), model.dtype)
    if "full_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        return {"full_attention": attention_bias(visible, model.dtype), "sliding_attention": near}
    return near


def logits_after(model: Any, prefix: Prefix, pairs: Sequence[Pair], kept: Tensor | None = None) -> Tensor:
    """The logits of each continuation's tokens. `kept` is [pair, position]: what a pair sees of the prefix."""
    tree = Tree()
    for index, pair in enumerate(pairs):
        tree.add(*pair, root=0 if kept is None else index)
    if not prefix_attention.fits(model, prefix):
        return _PackedRow(model, prefix).begin(tree, kept)
    length = prefix[0][0].size(2)
    inputs = _laid_out(tree, length, kept)
    tokens, positions, visible, predicting = (tensor.to(model.device) for tensor in inputs)
    attention = PrefixAttention(prefix, inputs[2][:, length:], inputs[3].unique())
    behind = torch.cat([torch.arange(length, device=model.device), positions])
    masks = attention_masks(model, visible, positions[:, None] - behind)
    return _logits(model, tokens, positions, masks, predicting, attention.installed(model))


def token_losses(logits: Tensor, pairs: Sequence[Pair]) -> Tensor:
    return -token_logprobs(logits, [token for _, continuation in pairs for token in continuation])


def greedy(model: Any, prefix: Prefix, queries: Sequence[Tokens], goes_on: Callable[[int, int], bool]) -> None:
    """Continue each query. `goes_on` gets its index and each new token, and says whether to continue.

    `generate` would copy the prefix for each query, where this loop packs all of them behind one.
    """
    tree, row = Tree(), _PackedRow(model, prefix)
    for query in queries:
        tree.add(query, [0])
    logits, going = row.begin(tree, None), list(range(len(queries)))
    while True:
        tokens = logits.argmax(-1)
        if not (places := [place for place, token in enumerate(tokens.tolist()) if goes_on(going[place], token)]):
            return
        logits, going = row.extend(places, tokens[places]), [going[place] for place in places]


class _PackedRow:
    """Sequences in one row behind a prefix. Each has its positions from the prefix's end on, whatever it sees of it."""

    def __init__(self, model: Any, prefix: Prefix) -> None:
        self._model = model
        self._cache = DynamicCache(prefix or None)
        self._positions = torch.arange(self._cache.get_seq_length(), device=model.device)  # of each cached key

    def begin(self, tree: Tree, kept: Tensor | None) -> Tensor:
        return self._run(*(tensor.to(self._positions.device) for tensor in _laid_out(tree, len(self._positions), kept)))

    def extend(self, places: list[int], tokens: Tensor) -> Tensor:
        """Add a token to some of the sequences that the last pass gave logits for."""
        own = torch.eye(len(places), dtype=torch.bool, device=self._positions.device)
        visible, every = torch.cat([self._last_visible[places], own], 1), torch.arange(len(places), device=own.device)
        return self._run(tokens.to(own.device), self._last_positions[places] + 1, visible, every)

    def _run(self, tokens: Tensor, positions: Tensor, visible: Tensor, predicting: Tensor) -> Tensor:
        self._positions = torch.cat([self._positions, positions])
        self._last_visible, self._last_positions = visible[predicting], positions[predicting]
        masks = attention_masks(self._model, visible, positions[:, None] - self._positions)
        cached = nullcontext({"use_cache": True, CACHE: self._cache})
        return _logits(self._model, tokens, positions, masks, predicting, cached)


def _laid_out(tree: Tree, length: int, kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """On the CPU, behind a prefix of this length: the tokens, their positions, what each sees, and which predict."""
    own = tree.visible()
    before = own.new_ones(len(tree), length) if kept is None else kept.cpu()[tree.roots()]
    return tree.tokens(), length + own.sum(1) - 1, torch.cat([before, own], 1), torch.tensor(tree.predicting)


def _logits(
    model: Any, tokens: Tensor, positions: Tensor, masks: Any, predicting: Tensor, keys: AbstractContextManager[Any]
) -> Tensor:
    """One pass. `keys` gives the keywords by which the model finds the earlier keys and values."""
    nodes, order = predicting.unique(return_inverse=True)
    with last_layer_at(model, nodes) if len(nodes) < len(tokens) else nullcontext(), keys as keywords:
        logits = model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=masks,
            logits_to_keep=0 if is_spread(model) else nodes,
            **keywords,
        ).logits.squeeze(0)
    if len(logits) != len(nodes):  # not all models keep fewer
        return logits[predicting]
    return logits if nodes.equal(predicting) else logits[order]  # its backward is slow, and training never needs it
