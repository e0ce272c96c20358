"""Many token sequences in one row, each of which sees only itself."""

from typing import Any

import torch
from torch import Tensor

Tokens = list[int]

# Models that keep the sequences of one row apart when their position ids restart. A test holds each to that.
PACKABLE = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo2", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)


class Tree:
    """Common beginnings are merged, so that a context is computed once for all of its continuations."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token. A root's number is negative.
        self.predicting: list[int] = []  # for each token of each continuation, the node before it

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, context: Tokens, continuation: Tokens, root: int = 0) -> None:
        """Sequences under different roots share nothing."""
        node, path = -1 - root, []
        for token in context + continuation[:-1]:
            path.append(node := self._nodes.setdefault((node, token), len(self._nodes)))
        self.predicting += path[len(context) - 1 :]

    def tokens(self) -> Tensor:
        return torch.tensor([token for _, token in self._nodes])

    def roots(self) -> list[int]:
        roots: list[int] = []
        for parent, _ in self._nodes:
            roots.append(roots[parent] if parent >= 0 else -1 - parent)
        return roots

    def visible(self) -> Tensor:
        """[node, node]: a token sees itself and its ancestors, so a row's sum is one more than its position."""
        sees = torch.eye(len(self), dtype=torch.bool).numpy()
        for (parent, _), node in self._nodes.items():
            if parent >= 0:
                sees[node] |= sees[parent]
        return torch.from_numpy(sees)


def is_packable(backbone: Any) -> bool:
    return (
        type(backbone).__module__.startswith("transformers.models.")
        and backbone.config.model_type in PACKABLE
        and backbone.config._attn_implementation in ("sdpa", "eager")
    )


def fits_a_tree(model: Any, longest: int) -> bool:
    """Whether sequences of up to this length may share a row. A mask of ours would overrule a sliding window."""
    return is_packable(model) and longest <= (getattr(model.config, "sliding_window", None) or longest)


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """From [query, key] or [row, query, key] to the mask that both eager and SDPA attention take as it is."""
    bias = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    return bias.masked_fill_(~visible, torch.finfo(dtype).min).view(-1, 1, *visible.shape[-2:])
