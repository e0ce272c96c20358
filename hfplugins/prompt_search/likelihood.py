"""The log-probability of each of several continuations of each context."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from ..distributed import ranks
from ..lm.batching import Tree, attention_bias, fits_a_tree, padded
from ..lm.tokenization import Tokens

Pair = tuple[Tokens, Tokens]  # a context and one continuation

_TREE_TOKENS = 768  # attention is paid for over a whole tree, and a new one repeats its prompt


def causal(model: Any, pairs: Sequence[Pair], batch_size: int) -> Tensor:
    """Pairs that begin alike should be neighbours."""
    longest = max(len(context) + len(continuation) for context, continuation in pairs)
    parts = _by_trees(model, pairs) if fits_a_tree(model, longest) else _by_rows(model, pairs, batch_size)
    wanted = (token for _, continuation in pairs for token in continuation)
    scores = [_chosen(logits, torch.tensor(list(islice(wanted, len(logits))))) for logits in parts]
    return torch.stack([each.sum() for each in torch.cat(scores).split([len(pair[1]) for pair in pairs])])


def encoder_decoder(model: Any, contexts: Sequence[Tokens], options: Sequence[Sequence[Tokens]]) -> Tensor:
    """One batch. A context is encoded once for all of its options."""
    inputs = padded(contexts, model.device)
    states = model.get_encoder()(**inputs).last_hidden_state
    owners = [row for row, own in enumerate(options) for _ in own]
    labels = pad_sequence([torch.tensor(each) for own in options for each in own], True, -100).to(model.device)
    logits = model(
        encoder_outputs=BaseModelOutput(states[owners]),
        attention_mask=inputs["attention_mask"][owners],
        labels=labels,
        use_cache=False,
    ).logits
    return _chosen(logits, labels.clamp(min=0)).where(labels.cpu() >= 0, 0).sum(1)


def _chosen(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens.to(logits.device)[..., None])[..., 0].cpu()


def _by_trees(model: Any, pairs: Sequence[Pair]) -> Iterator[Tensor]:
    tree = Tree()
    for index, (context, continuation) in enumerate(pairs):
        tree.add(context, continuation)
        if index + 1 == len(pairs) or (len(tree) >= _TREE_TOKENS and pairs[index + 1][0] != context):
            nodes, order = torch.tensor(tree.predicting, device=model.device).unique(return_inverse=True)
            visible = tree.visible().to(model.device)
            yield model(
                input_ids=tree.tokens().to(model.device)[None],
                position_ids=visible.sum(1)[None] - 1,
                attention_mask=attention_bias(visible, model.dtype),
                logits_to_keep=nodes,
                use_cache=False,
            ).logits[0, order]
            tree = Tree()


def _by_rows(model: Any, pairs: Sequence[Pair], batch_size: int) -> Iterator[Tensor]:
    """Continuations of one token share their context's row."""
    for chunk in ranks.groups(pairs, batch_size):
        rows: dict[tuple[int, ...], int] = {}
        owners = [rows.setdefault((*context, *continuation[:-1]), len(rows)) for context, continuation in chunk]
        logits = model(**padded(list(rows), model.device), use_cache=False).logits
        for row, (context, continuation) in zip(owners, chunk, strict=True):
            yield logits[row, len(context) - 1 :][: len(continuation)]
