"""Ways to the gradient that autograd would give, with fewer large tensors on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from ..distributed.parameters import is_partition
from ..isolation import Patches
from ..lm.batching import is_packable


def log_softmax_at(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The distributions, without a graph, and the targets' own log-probabilities. Backward overwrites the former."""
    return _LogSoftmaxAt.apply(logits, targets[:, None])


@contextmanager
def fused_gelu(*models: nn.Module) -> Iterator[None]:
    """Run GPT-2's activation as one operation in place of eight. Checkpointed layers need this during backward too."""
    with Patches() as patches:
        for module in {each for model in models for each in model.modules() if type(each) is NewGELUActivation}:
            patches.set(module, "forward", partial(nn.functional.gelu, approximate="tanh"))
        yield


@contextmanager
def sparse_lookup(model: Any) -> Iterator[None]:
    """For one pass: one gradient for an embedding that is tied to the head, in place of two and their sum.

    The rows that were looked up join the head's gradient in place, so back ends still see a dense one.
    """
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = isinstance(embedding, nn.Embedding) and type(head) is nn.Linear and embedding.weight is head.weight
    trains = is_tied and head.weight.requires_grad and torch.is_grad_enabled()
    with Patches() as patches:
        if trains and is_packable(model) and not is_partition(head.weight) and model.device.type in ("cpu", "cuda"):
            for module, alias in zip((head, embedding), _Tied.apply(head.weight), strict=True):
                patches.set(module, "weight", alias)
            patches.set(embedding, "sparse", True)
        yield


class _LogSoftmaxAt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(log_p := logits.log_softmax(-1), targets)
        ctx.mark_non_differentiable(log_p)
        ctx.set_materialize_grads(False)
        return log_p, log_p.gather(1, targets)[:, 0]

    @staticmethod
    def backward(ctx: Any, _: None, gradient: Tensor) -> tuple[Tensor, None]:
        log_p, targets = ctx.saved_tensors  # d log p[target] / d logits = one_hot(target) - p
        return log_p.exp_().mul_(-gradient[:, None]).scatter_add_(1, targets, gradient[:, None]), None


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.detach(), weight.detach()

    @staticmethod
    def backward(ctx: Any, of_head: Tensor, of_lookup: Tensor) -> Tensor:
        # On a GPU, a repeated token's rows would otherwise be added in any order, and a resumed run would differ.
        return of_head.add_(of_lookup.coalesce() if of_lookup.is_sparse else of_lookup)
