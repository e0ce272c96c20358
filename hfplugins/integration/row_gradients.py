"""Each row's gradient of narrow linear layers, such as LoRA's, from one pass over a batch of rows.

For y = W x, row r's part of the gradient is the sum over its tokens of (dL/dy) x^T. If the batch's loss is
sum_r c_r L_r, dividing that part by c_r gives the gradient of the row's own loss L_r.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..compat import shifts_labels
from ..data.side_data import Batch, SideData
from ..distributed.layouts import Layout
from ..distributed.module_names import named_modules
from ..distributed.weights import Shards
from ..lm.tokenization import count_labels, count_tokens
from .losses import Losses, unscaled

# Every rank sums these layers' squares whole, so they must be small.
_NARROW = 256


class _NotByRow(Exception):
    """A layer's input is not laid out row by row."""


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and in backward shows `visit` its input and its output's gradient.

    The input is saved as any activation is, so checkpointing recomputes it. Backward is asked for `handle`'s gradient.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, handle: Tensor, visit: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.visit = visit
        return output.clone()  # the model may go on in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.visit(*ctx.saved_tensors, gradient)
        return gradient, None, None, None


class RowGradients:
    """Per-example gradients of side data, for the weights in `names`."""

    def __init__(self, losses: Losses, layout: Layout, data: SideData, names: list[str]) -> None:
        self.names = names
        self._losses = losses
        self._layout = layout
        self._data = data
        modules = named_modules(layout.model)
        self._layers = {name: modules.get(name.removesuffix(".weight")) for name in names}
        shifted = shifts_labels(losses.trainer)
        self._labels = [count_labels(row, shifted) or 1 for row in data.rows]
        self._lengths = [count_tokens(row) for row in data.rows]
        self._by_token = True  # c_r is the row's share of the labelled tokens, else of the rows

    def applies(self) -> bool:
        """Whether all weights are narrow linear layers, and the loss is a stock one that keeps rows apart."""
        uses = Counter(id(p) for _, p in self._layout.model.named_parameters(remove_duplicate=False))
        return (
            len(self._data) > 2
            and all(self._lengths)  # else the collator tokenises, and a row's weight in the loss is unknown
            and self._losses.is_stock
            and all(
                type(layer) is nn.Linear
                and uses[id(self._layout.parameters[name])] == 1
                and min(self._layout.shape(name)) <= _NARROW
                for name, layer in self._layers.items()
            )
        )

    def groups(self, size: int) -> list[Sequence[int]]:
        """Batches of rows of like length, each with no more tokens than `size` of the longest rows.

        The longest come first, so that a batch that does not fit fails at once.
        """
        groups: list[list[int]] = []
        for index in sorted(range(len(self._data)), key=lambda index: -self._lengths[index]):
            if groups and (len(groups[-1]) + 1) * self._lengths[groups[-1][0]] <= size * self._lengths[groups[0][0]]:
                groups[-1].append(index)
            else:
                groups.append([index])
        return list(groups)

    def calibrate(self, gradient: Callable[[Batch], Shards]) -> bool:
        """Find the c_r that reproduces `gradient` on the rows with the fewest and the most labels, if any does."""
        order = sorted(range(len(self._data)), key=lambda index: (self._labels[index], self._lengths[index]))
        pair = [order[0], order[-1]]
        singles = [gradient(self._data.collate([index])) for index in pair]
        try:
            parts = self._parts(pair, lambda rows: rows)
        except _NotByRow:
            return False
        if any(type(g) is not Tensor or g.shape != self._layout.shape(n) for s in singles for n, g in s.items()):
            return False
        if not parts or any(single.keys() != parts.keys() for single in singles):
            return False
        wanted = {name: torch.stack([single[name].float() for single in singles]) for name in parts}

        device = self._losses.trainer.args.device

        def error(by_token: bool) -> float:
            factors = self._factors(pair, by_token)
            errors = [
                ((part * factors.to(part.device) - wanted[name]).norm() / (wanted[name].norm() + 1e-20)).to(device)
                for name, part in parts.items()
            ]
            return float(torch.stack(errors).max())

        lowest, self._by_token = min((error(by_token), by_token) for by_token in (True, False))
        return lowest < (0.1 if self._losses.is_half_precision else 1e-3)

    def squares(self, group: Sequence[int]) -> Shards:
        """The sum over these rows of each one's squared gradient, whole."""
        factors = self._factors(group, self._by_token)
        return self._parts(group, lambda rows: (rows * factors.to(rows.device)).square_().sum(0))

    def _factors(self, group: Sequence[int], by_token: bool) -> Tensor:
        """1 / c_r, shaped (rows, 1, 1)."""
        sizes = torch.tensor([float(self._labels[index]) if by_token else 1.0 for index in group])
        return (sizes.sum() / sizes).view(-1, 1, 1).to(self._losses.trainer.args.device)

    def _parts(self, group: Sequence[int], reduce: Callable[[Tensor], Tensor]) -> Shards:
        """`reduce` of each weight's gradient, split into (rows, out, in)."""
        batch = self._data.collate(group)
        by_row = self._splitter(batch, group)

        def attempt(scale: float) -> tuple[Shards, list[Tensor]]:
            parts: Shards = {}
            misfits: list[_NotByRow] = []  # raised afterwards, since a sharded model cannot stop within a pass
            handle = torch.zeros((), device=self._losses.trainer.args.device, requires_grad=True)

            def add(name: str, inputs: Tensor, gradient: Tensor) -> None:
                try:
                    part = by_row(unscaled(gradient, scale).float()).mT @ by_row(inputs.float())
                    parts[name] = parts[name] + part if name in parts else part
                except _NotByRow as misfit:
                    misfits.append(misfit)

            def tap(name: str, layer: nn.Module, args: Any, output: Tensor) -> Tensor | None:
                return (
                    _Tap.apply(output, args[0].detach(), handle, partial(add, name)) if output.requires_grad else None
                )

            with self._losses.probing(batch) as compute, ExitStack() as hooks:
                for name, layer in self._layers.items():
                    assert layer is not None
                    hooks.enter_context(layer.register_forward_hook(partial(tap, name)))
                if (loss := compute()).requires_grad:
                    torch.autograd.grad(loss * scale, handle, allow_unused=True)
            if misfits:
                raise misfits[0]
            reduced = {name: reduce(parts.pop(name)) for name in list(parts)}
            return reduced, list(reduced.values())

        return self._losses.without_overflow(attempt)

    def _splitter(self, batch: Batch, group: Sequence[int]) -> Callable[[Tensor], Tensor]:
        """A function from a layer's (..., width) values to (rows, tokens, width)."""
        rows = len(group)
        sequences = len(batch["input_ids"]) if "input_ids" in batch else rows
        lengths = [self._lengths[index] for index in group]

        def split(values: Tensor) -> Tensor:
            tokens = values.reshape(-1, values.size(-1))
            if sequences == 1 and rows > 1 and len(tokens) >= sum(lengths):  # padding-free: one after another
                return pad_sequence(list(tokens[: sum(lengths)].split(lengths)), batch_first=True)
            if sequences % rows or len(tokens) % sequences:
                raise _NotByRow
            # Preference batches hold all chosen sequences, then all rejected ones.
            return tokens.view(sequences // rows, rows, -1, tokens.size(-1)).transpose(0, 1).flatten(1, 2)

        return split
