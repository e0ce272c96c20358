"""A packed row's attention to a prefix, which is read in place of a cache, and to no other sequence's tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..isolation import Patches
from . import split_attention
from .batching import is_packable, is_spread
from .split_attention import Block, block, stack_size

Prefix = Sequence[tuple[Tensor, Tensor]]  # each layer's keys and values: [1, heads, positions, head size]

_NAME = "hfplugins_prefix"
_BLOCK_QUERIES = 96  # fewer skip more keys, and take more calls


def fits(model: Any, prefix: Prefix) -> bool:
    """Not with eager attention, which is where models cap their scores or add sinks."""
    if not prefix or not is_packable(model) or model.config._attn_implementation != "sdpa" or is_spread(model):
        return False
    keys = prefix[0][0]
    return split_attention.is_supported(keys.device, _computed_in(keys), keys.size(3))


class PrefixAttention:
    """For one pass over a row, whose logits are right only at the tokens `wanted`, which ascend.

    `visible` is [token, token], on the CPU. The model is given no cache, and a mask over the prefix and the row.
    """

    def __init__(self, prefix: Prefix, visible: Tensor, wanted: Tensor) -> None:
        self._prefix, self._wanted, self._wanted_there = prefix, wanted.tolist(), wanted.to(prefix[0][0].device)
        self._first_seen = visible.byte().argmax(1).tolist()
        self._blocks: dict[tuple[int, bool], list[Block]] = {}  # by mask, and for the last layer

    @contextmanager
    def installed(self, model: Any) -> Iterator[dict[str, Any]]:
        """Gives the keywords that the pass needs."""
        with Patches() as patches:
            patches.set(model.config, "_attn_implementation_internal", _NAME)
            yield {"prefix_attention": self, "use_cache": False}

    def __call__(self, layer: int, query: Tensor, own: Sequence[Tensor], mask: Tensor, scale: float | None) -> Tensor:
        """[1, token, head, head size]. In the last layer, nothing reads the output of a token that is not wanted."""
        dtype, is_last = _computed_in(query), layer == len(self._prefix) - 1
        if (name := (mask.data_ptr(), is_last)) not in self._blocks:
            self._blocks[name] = self._split(mask[0, 0], is_last, stack_size(query, own[0]), dtype)
        asking = query.index_select(2, self._wanted_there) if is_last else query
        shared, own = [half.to(dtype).contiguous() for half in self._prefix[layer]], [half.to(dtype) for half in own]
        output = split_attention.attend(asking.to(dtype), shared, own, self._blocks[name], scale).transpose(1, 2)
        if is_last:
            return output.new_zeros(query.transpose(1, 2).shape).index_copy_(1, self._wanted_there, output)
        return output

    def _split(self, bias: Tensor, is_last: bool, stack: int, dtype: torch.dtype) -> list[Block]:
        """The prefix's block, and then for each run of queries the stretch of the row that they see."""
        tokens, size = self._wanted if is_last else range(len(bias)), _BLOCK_QUERIES
        shared, own = (bias[self._wanted_there] if is_last else bias).tensor_split([-len(bias)], 1)
        blocks = [block(shared, slice(None), slice(None), stack, dtype)]
        for queries in (slice(start, start + size) for start in range(0, len(tokens), size)):
            keys = slice(min(self._first_seen[token] for token in tokens[queries]), tokens[queries][-1] + 1)
            blocks.append(block(own, queries, keys, stack, dtype))
        return blocks


def _computed_in(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    return options["prefix_attention"](module.layer_idx, query, (key, value), mask, options.get("scaling")), None


AttentionInterface.register(_NAME, _attention)  # a name of our own, which only `installed` gives to a model
