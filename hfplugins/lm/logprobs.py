"""Log-probabilities: of tokens from logits, and of continuations after their contexts."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from ..isolation import eval_mode, without_router_loss
from .batching import Tree, batched, contiguous_head, fits_a_tree, is_spread, padded, tree_inputs
from .rows import IGNORE
from .tokenization import Tokens

Pair = tuple[Tokens, Tokens]  # a context and one continuation, each of one token or more

_TREE_TOKENS = 768  # attention is paid for over a whole tree, and a new one repeats its prompt


def token_logprobs(logits: Tensor, labels: Tensor | Sequence[int]) -> Tensor:
    """The fp32 log-probability of each label, and 0 where it is `IGNORE`. Nothing is shifted.

    `logits` is [token, vocabulary] or [row, token, vocabulary]. Rows go one by one, so no second copy is held.
    """
    labels = torch.as_tensor(labels, device=logits.device)
    if logits.ndim == 3:
        return torch.stack(list(map(token_logprobs, logits, labels)))
    return -cross_entropy(logits.float(), labels, ignore_index=IGNORE, reduction="none")


@torch.no_grad()
def sequence_logprobs(model: Any, pairs: Sequence[Pair], batch_size: int) -> Tensor:
    """[pair], on the CPU: each continuation's summed log-probability under a causal or encoder-decoder model.

    It runs in eval mode and makes as many passes as it takes. Put pairs that begin alike next to each other, since
    what they share is computed once.
    """
    model = _backbone(model)
    with eval_mode(model):
        if getattr(model.config, "is_encoder_decoder", False):
            options = [(context, [each for _, each in own]) for context, own in groupby(pairs, itemgetter(0))]
            parts = [_decoder_logprobs(model, batch) for batch in batched(options, batch_size)]
        elif _fit_a_tree(model, pairs):
            parts = [_summed(_tree_logits(model, model, [tree]), own) for tree, own in _trees(pairs)]
        else:
            parts = [_summed(_row_logits(model, model, own), own) for own in batched(pairs, batch_size)]
    return torch.cat(parts).cpu()


def batch_logprobs(model: Any, groups: Sequence[Sequence[Pair]], forward: Callable[..., Any] | None = None) -> Tensor:
    """[pair], with its graph: as `sequence_logprobs` for a causal model, but in exactly one pass, as ZeRO-3 needs.

    The pairs of a group share a row where the model allows. `forward` is the model as its engine wraps it.
    """
    forward, model = forward or model, _backbone(model)
    pairs = [pair for group in groups for pair in group]
    with without_router_loss(model):
        if not _fit_a_tree(model, pairs):
            return _summed(_row_logits(forward, model, pairs), pairs)
        trees = [Tree() for _ in groups]
        for tree, group in zip(trees, groups, strict=True):
            for pair in group:
                tree.add(*pair)
        return _summed(_tree_logits(forward, model, trees), pairs)


def continuation_logits(model: Any, pairs: Sequence[Pair]) -> Tensor:
    """[continuation token, vocabulary], with its graph, from one pass of a causal model over padded rows."""
    return _row_logits(model, model.get_base_model() if isinstance(model, PeftModel) else model, pairs)


def shared_logits(model: Any, pairs: Sequence[Pair]) -> Tensor:
    """As `continuation_logits`, but without padding and with shared beginnings computed once, if the model allows."""
    if not _fit_a_tree(backbone := _backbone(model), pairs):
        return continuation_logits(model, pairs)
    return torch.cat([_tree_logits(backbone, backbone, [tree]) for tree, _ in _trees(pairs)])


def label_losses(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """[row]: the summed loss on a padded batch's `labels`, under a causal or encoder-decoder model."""
    inputs = {key: value.to(model.device) for key, value in batch.items()}
    if model.config.is_encoder_decoder:
        return -token_logprobs(model(**inputs, use_cache=False).logits, inputs["labels"]).sum(1)
    labels = inputs.pop("labels")[:, 1:]
    logits = model(**inputs, use_cache=False).logits[:, -labels.size(1) - 1 : -1]  # after any virtual tokens
    return -token_logprobs(logits, labels).sum(1)


def _backbone(model: Any) -> Any:
    """LoRA's layers are inside the base model, while a soft prompt is added by PEFT's wrapper."""
    has_layers = isinstance(model, PeftModel) and not model.active_peft_config.is_prompt_learning
    return model.get_base_model() if has_layers else model


def _fit_a_tree(model: Any, pairs: Sequence[Pair]) -> bool:
    return fits_a_tree(model, max(len(context) + len(continuation) for context, continuation in pairs))


def _summed(logits: Tensor, pairs: Sequence[Pair]) -> Tensor:
    logprobs = token_logprobs(logits, [token for _, continuation in pairs for token in continuation])
    return torch.stack([each.sum() for each in logprobs.split([len(continuation) for _, continuation in pairs])])


def _trees(pairs: Sequence[Pair]) -> Iterator[tuple[Tree, Sequence[Pair]]]:
    tree, start = Tree(), 0
    for end, (context, continuation) in enumerate(pairs, 1):
        tree.add(context, continuation)
        if end == len(pairs) or (len(tree) >= _TREE_TOKENS and pairs[end][0] != context):
            yield tree, pairs[start:end]
            tree, start = Tree(), end


def _tree_logits(forward: Callable[..., Any], model: Any, trees: Sequence[Tree]) -> Tensor:
    """[continuation token, vocabulary]. The rows end together, so that few positions need logits."""
    width, device = max(map(len, trees)), model.device
    slots = [(row, width - len(tree) + node) for row, tree in enumerate(trees) for node in tree.predicting]
    rows, positions = torch.tensor(slots).T
    kept, order = (None, positions) if is_spread(model) else positions.unique(return_inverse=True)
    return forward(
        **tree_inputs(trees, model.dtype, device),
        logits_to_keep=0 if kept is None else kept.to(device),
        use_cache=False,
    ).logits[rows, order]


def _row_logits(forward: Callable[..., Any], model: Any, pairs: Sequence[Pair]) -> Tensor:
    """[continuation token, vocabulary]. Continuations of one token share their context's row."""
    sequences: dict[tuple[int, ...], int] = {}
    owners = [sequences.setdefault((*context, *continuation[:-1]), len(sequences)) for context, continuation in pairs]
    takes = inspect.signature(model.forward).parameters
    left = "position_ids" in takes  # which keep padding on the left from shifting a row
    inputs: dict[str, Any] = padded(list(sequences), model.device, left=left)
    width, slots = inputs["input_ids"].size(1), []
    for owner, (context, continuation) in zip(owners, pairs, strict=True):
        end = 0 if left else len(context) + len(continuation) - 1 - width
        slots += [(owner, position) for position in range(end - len(continuation), end)]
    rows, positions = torch.tensor(slots).T  # from the end, so they hold however many logits come back
    if left:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    if "logits_to_keep" in takes:
        inputs["logits_to_keep"] = int(-positions.min())
    with contiguous_head(model):
        return forward(**inputs, use_cache=False).logits[rows, positions]


def _decoder_logprobs(model: Any, batch: Sequence[tuple[Tokens, list[Tokens]]]) -> Tensor:
    """Each context is encoded once for all of its continuations."""
    inputs = padded([context for context, _ in batch], model.device)
    states = model.get_encoder()(**inputs).last_hidden_state
    owners = [row for row, (_, own) in enumerate(batch) for _ in own]
    labels = pad_sequence([torch.tensor(each) for _, own in batch for each in own], True, IGNORE).to(model.device)
    logits = model(
        encoder_outputs=BaseModelOutput(states[owners]),
        attention_mask=inputs["attention_mask"][owners],
        labels=labels,
        use_cache=False,
    ).logits
    return token_logprobs(logits, labels).sum(1)
