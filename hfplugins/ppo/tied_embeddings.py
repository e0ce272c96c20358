"""One gradient for an embedding that is tied to the head, where autograd would build three of the table's size."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.parameters import is_partition
from ..isolation import Patches
from ..lm.batching import is_packable


@contextmanager
def sparse_lookup(model: Any) -> Iterator[None]:
    """For one pass. The rows that were looked up join the head's gradient in place, so back ends see a dense one."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = isinstance(embedding, nn.Embedding) and type(head) is nn.Linear and embedding.weight is head.weight
    trains = is_tied and head.weight.requires_grad and torch.is_grad_enabled()
    with Patches() as patches:
        if trains and is_packable(model) and not is_partition(head.weight) and model.device.type in ("cpu", "cuda"):
            for module, alias in zip((head, embedding), _Tied.apply(head.weight), strict=True):
                patches.set(module, "weight", alias)
            patches.set(embedding, "sparse", True)
        yield


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.detach(), weight.detach()

    @staticmethod
    def backward(ctx: Any, of_head: Tensor, of_lookup: Tensor) -> Tensor:
        # On a GPU, a repeated token's rows would otherwise be added in any order, and a resumed run would differ.
        return of_head.add_(of_lookup.coalesce() if of_lookup.is_sparse else of_lookup)
