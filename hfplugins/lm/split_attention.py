"""Attention whose keys come in blocks that are never joined, with the fused kernels that SDPA itself calls on a CPU.

A kernel gives each query's log-sum-exp of scores, by which the blocks' outputs are merged exactly. SDPA's public
function drops it, so the kernels are called by their own names, once `is_supported` has seen them agree with SDPA.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_ATEN = torch.ops.aten
_HIDDEN = -1e30  # a kernel may overflow on the least float, and then gives 0 as the log-sum-exp of nothing


class Block(NamedTuple):
    """Some queries, the keys that they may see, and the bias between them as a kernel takes it."""

    queries: slice
    keys: slice
    bias: Tensor


def stack_size(query: Tensor, key: Tensor) -> int:
    """How many heads that share keys run as one. That is less work, but backward gives each such stack one thread."""
    heads, group = query.size(1), query.size(1) // key.size(1)
    most = max(heads // torch.get_num_threads(), 1)
    return max(size for size in range(1, most + 1) if group % size == 0)


def block(bias: Tensor, queries: slice, keys: slice, stack: int, dtype: torch.dtype) -> Block:
    """`bias` is [query, key], and `stack` is as `stack_size` gives it."""
    part = bias[queries, keys].to(dtype).clamp(min=max(_HIDDEN, torch.finfo(dtype).min))
    return Block(queries, keys, part.repeat(1, 1, stack, 1))


def attend(
    query: Tensor, shared: Sequence[Tensor], own: Sequence[Tensor], blocks: Sequence[Block], scale: float | None
) -> Tensor:
    """One softmax over the `shared` keys and values and the `own`. Tensors are [1, head, token, head size].

    The first block is that of all queries and the shared keys. The others divide the queries in order, over own keys.
    """
    return _Attention.apply(query, *shared, *own, blocks, scale)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def is_supported(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether there are kernels, and they give SDPA's output and gradients on a case with odd sizes."""
    if device.type != "cpu":
        return False
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, 37), (4, 37), (2, 21), (2, 21), (2, 37), (2, 37)]
    gradient, *inputs = (torch.randn(1, *shape, head_size, generator=generator).to(device, dtype) for shape in shapes)
    query, *halves = (each.requires_grad_() for each in inputs)
    visible = torch.ones(37, 58, dtype=torch.bool, device=device).tril(21).triu(-1)  # the last ones see no shared key
    bias, every, stack = torch.where(visible, 0.0, -torch.inf), slice(None), stack_size(query, halves[0])
    blocks = [block(bias[:, :21], every, every, stack, dtype)]
    blocks += [block(bias[:, 21:], rows, slice(rows.stop), stack, dtype) for rows in (slice(0, 3), slice(3, 37))]
    keys, values = (torch.cat(halves[half::2], 2).repeat_interleave(2, 1) for half in range(2))
    try:
        with torch.autocast(device.type, enabled=False):
            outputs = attend(query, halves[:2], halves[2:], blocks, None)
            expected = scaled_dot_product_attention(query, keys, values, attn_mask=visible)
            ours, theirs = ([each, *torch.autograd.grad(each, inputs, gradient)] for each in (outputs, expected))
    except (AttributeError, RuntimeError, ValueError):
        return False
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-3)
    return all((a - b).norm() <= tolerance * b.norm() for a, b in zip(ours, theirs, strict=True))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, shared_key, shared_value, key, value, blocks, scale = inputs
        shared, shared_sums = _forward(query, shared_key, shared_value, blocks[0].bias, scale)
        parts = [_forward(query[:, :, q], key[:, :, k], value[:, :, k], bias, scale) for q, k, bias in blocks[1:]]
        own, own_sums = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        share = (own_sums - shared_sums).sigmoid()[..., None]
        output = shared.to(share.dtype).lerp_(own.to(share.dtype), share).to(query.dtype)
        ctx.save_for_backward(*inputs[:5], output, shared_sums.logaddexp(own_sums), *(each.bias for each in blocks))
        ctx.spans, ctx.scale = [each[:2] for each in blocks[1:]], scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and sums, a kernel computes exactly its block's part of each gradient."""
        query, shared_key, shared_value, key, value, output, sums, shared_bias, *biases = ctx.saved_tensors
        by_query = gradient, query, output, sums
        of_query, *of_shared = _backward(by_query, shared_key, shared_value, shared_bias, ctx.scale)
        if not any(ctx.needs_input_grad[index] for index in (0, 3, 4)):  # as in a frozen model's first layer
            return None, *of_shared, None, None, None, None
        of_key, of_value = torch.zeros_like(key), torch.zeros_like(value)
        for (q, k), bias in zip(ctx.spans, biases, strict=True):
            parts = _backward([each[:, :, q] for each in by_query], key[:, :, k], value[:, :, k], bias, ctx.scale)
            for total, part in zip((of_query[:, :, q], of_key[:, :, k], of_value[:, :, k]), parts, strict=True):
                total.add_(part)
        return of_query, *of_shared, of_key, of_value, None, None


def _stacked(by_query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    """[stack, key head, query, ...]. Heads that share keys become more queries or more rows, so no key is repeated."""
    return by_query.reshape(key.size(1), -1, bias.size(2), *by_query.shape[3:]).transpose(0, 1)


def _forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp."""
    stacks = _stacked(query, key, bias)
    key, value = (each.expand(len(stacks), -1, -1, -1) for each in (key, value))
    output, sums = _ATEN._scaled_dot_product_flash_attention_for_cpu(stacks, key, value, attn_mask=bias, scale=scale)
    return output.transpose(0, 1).reshape(query.shape), sums.transpose(0, 1).reshape(query.shape[:3])


def _backward(
    by_query: Sequence[Tensor], key: Tensor, value: Tensor, bias: Tensor, scale: float | None
) -> list[Tensor]:
    """The gradients of the queries, keys and values."""
    gradient, query, output, sums = (_stacked(each, key, bias) for each in by_query)
    key, value = (each.expand(len(query), -1, -1, -1) for each in (key, value))
    found = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, sums, 0.0, False, attn_mask=bias, scale=scale
    )
    halves = (each.sum(0, keepdim=True) if len(each) > 1 else each for each in found[1:3])
    return [found[0].transpose(0, 1).reshape(by_query[1].shape), *halves]
