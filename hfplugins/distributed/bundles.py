"""Element-wise work on many tensors, in bundles that need few launches and no large temporary."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

Pieces = list[Tensor]

# Elements per bundle of work. A CPU bundle stays in cache between its operations; elsewhere launches cost more.
_CPU_BUNDLE, _ACCELERATOR_BUNDLE = 2**19, 2**24


def bundled(groups: list[Pieces]) -> Iterator[list[Pieces]]:
    """Cut large tensors and collect small ones: no temporary is large, and a LoRA adapter takes few operations."""
    limit = _CPU_BUNDLE if groups[0][0].is_cpu else _ACCELERATOR_BUNDLE
    bundle: list[Sequence[Tensor]] = []
    size = 0
    for tensors in groups:
        first = tensors[0]
        pieces: Iterable[Sequence[Tensor]] = [tensors]
        if first.numel() > limit:
            pieces = zip(*(t.split(max(1, limit * len(first) // first.numel())) for t in tensors), strict=True)
        for piece in pieces:
            if bundle and size + piece[0].numel() > limit:
                yield list(map(list, zip(*bundle, strict=True)))
                bundle, size = [], 0
            bundle.append(piece)
            size += piece[0].numel()
    yield list(map(list, zip(*bundle, strict=True)))


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return torch._utils._flatten_dense_tensors(pieces).float()


def sum_of_squares(pieces: Sequence[Tensor]) -> Tensor:
    if not pieces[0].is_cpu:  # one launch and no copy. A CPU's norm is slower than its dot product.
        return torch.stack(torch._foreach_norm(list(pieces), 2, dtype=torch.float32)).square_().sum()
    joined = _joined(pieces)
    return joined @ joined


def add_pull(factor: float, weights: Pieces, anchors: Pieces, gradients: Pieces, *importance: Pieces) -> Pieces:
    """Add `factor * force` to the gradients, where a force is an offset times any importance. Return the offsets."""
    offsets = torch._foreach_sub(weights, anchors)
    if importance:
        torch._foreach_addcmul_(gradients, offsets, importance[0], value=factor)
    else:
        torch._foreach_add_(gradients, offsets, alpha=factor)
    return list(offsets)


def measured_pull(factor: float, of_force: bool, of_gradient: bool, *tensors: Pieces) -> Tensor:
    """`add_pull`, and the sums of offset * force, force² and the former gradient². One not asked for may be NaN."""
    _, _, gradients, *importance = tensors
    squared_force = squared_gradient = torch.full((), torch.nan, device=gradients[0].device)
    if of_gradient:
        squared_gradient = sum_of_squares(gradients)
    offsets = add_pull(factor, *tensors)
    if importance:
        forces = torch._foreach_mul(offsets, importance[0])
        energy = _joined(offsets) @ _joined(forces)
        squared_force = sum_of_squares(forces) if of_force else squared_force
    else:
        energy = squared_force = sum_of_squares(offsets)
    return torch.stack([energy, squared_force, squared_gradient])
