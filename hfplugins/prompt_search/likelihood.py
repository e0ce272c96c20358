"""The log-probability of each of several continuations of each context."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from ..ppo.batches import is_packable

Tokens = list[int]
Pair = tuple[Tokens, Tokens]  # a context and one continuation

_TREE_TOKENS = 768  # attention is paid for over a whole tree, and a new one repeats its prompt


class _Tree:
    """Sequences with their common beginnings merged, so that a prompt is computed once for all of its rows."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}  # by parent and token
        self.predicting: list[int] = []  # for each token of each continuation, the node before it

    def add(self, context: Tokens, continuation: Tokens) -> None:
        node, path = -1, []
        for token in context + continuation[:-1]:
            path.append(node := self.nodes.setdefault((node, token), len(self.nodes)))
        self.predicting += path[len(context) - 1 :]

    def inputs(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """One row, in which a token sees its ancestors only and has its depth as its position."""
        sees = torch.eye(len(self.nodes), dtype=torch.bool).numpy()
        for (parent, _), node in self.nodes.items():
            if parent >= 0:
                sees[node] |= sees[parent]
        visible = torch.from_numpy(sees)
        return {
            "input_ids": torch.tensor([[token for _, token in self.nodes]]),
            "position_ids": visible.sum(1)[None] - 1,
            "attention_mask": torch.where(visible, 0, torch.finfo(dtype).min).to(dtype)[None, None],
        }


def causal(model: Any, pairs: Sequence[Pair], batch_size: int) -> Tensor:
    """Pairs that begin alike should be neighbours."""
    window = getattr(model.config, "sliding_window", None)
    longest = max(len(context) + len(continuation) for context, continuation in pairs)
    merges = is_packable(model) and longest <= (window or longest)  # a mask of ours would overrule the window
    parts = _by_trees(model, pairs) if merges else _by_rows(model, pairs, batch_size)
    scores, wanted = [], [token for _, continuation in pairs for token in continuation]
    for logits in parts:
        own, wanted = wanted[: len(logits)], wanted[len(logits) :]
        scores.append(_chosen(logits, torch.tensor(own)))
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


def padded(rows: Sequence[Tokens], device: torch.device, side: str = "right") -> dict[str, Tensor]:
    tokens = [torch.tensor(row) for row in rows]
    columns = {"input_ids": tokens, "attention_mask": list(map(torch.ones_like, tokens))}
    return {name: pad_sequence(each, True, padding_side=side).to(device) for name, each in columns.items()}


def _chosen(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens.to(logits.device)[..., None])[..., 0].cpu()


def _by_trees(model: Any, pairs: Sequence[Pair]) -> Iterator[Tensor]:
    tree = _Tree()
    for index, (context, continuation) in enumerate(pairs):
        tree.add(context, continuation)
        if index + 1 == len(pairs) or (len(tree.nodes) >= _TREE_TOKENS and pairs[index + 1][0] != context):
            nodes, order = torch.tensor(tree.predicting, device=model.device).unique(return_inverse=True)
            inputs = {name: value.to(model.device) for name, value in tree.inputs(model.dtype).items()}
            yield model(**inputs, logits_to_keep=nodes, use_cache=False).logits[0, order]
            tree = _Tree()


def _by_rows(model: Any, pairs: Sequence[Pair], batch_size: int) -> Iterator[Tensor]:
    """Continuations of one token share their context's row."""
    for start in range(0, len(pairs), batch_size):
        chunk = pairs[start : start + batch_size]
        rows: dict[tuple[int, ...], int] = {}
        owners = [rows.setdefault((*context, *continuation[:-1]), len(rows)) for context, continuation in chunk]
        logits = model(**padded(list(map(list, rows)), model.device), use_cache=False).logits
        for row, (context, continuation) in zip(owners, chunk, strict=True):
            yield logits[row, len(context) - 1 :][: len(continuation)]
