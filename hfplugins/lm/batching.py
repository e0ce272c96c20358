"""From tokens to batches: padded rows of like length, or prefix trees that hold many sequences in one row."""

import inspect
from collections.abc import Iterable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .rows import IGNORE, Row
from .tokenization import Tokens

T = TypeVar("T")

# Models that keep the sequences of one row apart when their position ids restart. A test holds each to that.
PACKABLE = frozenset(
    {"gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "olmo2", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)


def inner_model(model: Any) -> Any:
    """The model of transformers inside any adapter or wrapper. None if there is none."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def pad_token(tokenizer: Any) -> int:
    """The token to pad with. Any will do where the tokenizer names none, since padding is masked."""
    return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)


def end_tokens(tokenizer: Any, eos_token_id: Any) -> list[int]:
    """The tokenizer's EOS, and then the one or several of a generation config."""
    others = torch.as_tensor([] if eos_token_id is None else eos_token_id).flatten().tolist()
    return [token for token in dict.fromkeys([tokenizer.eos_token_id, *others]) if token is not None]


def position_limit(config: Any) -> int | None:
    """The most tokens that a model takes, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def batched(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def by_length(rows: Sequence[Sized], batch_size: int) -> list[Sequence[int]]:
    """The rows' numbers in batches of like length, which need little padding."""
    return batched(sorted(range(len(rows)), key=lambda index: len(rows[index])), batch_size)


def padded(
    rows: Sequence[Sequence[int] | Tensor], device: torch.device, *, filler: int = 0, left: bool = False
) -> dict[str, Tensor]:
    """`input_ids` and their `attention_mask`."""
    tokens, side = [torch.as_tensor(row) for row in rows], "left" if left else "right"
    return {
        "input_ids": pad_sequence(tokens, True, filler, side).to(device),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), True, 0, side).to(device),
    }


def pad_batch(rows: Sequence[Row], pad_id: int) -> dict[str, Tensor]:
    """Pad on the right and keep the labels, which a language-modelling collator would overwrite."""

    def pad(sequences: Iterable[Sequence[int]], value: int) -> Tensor:
        return pad_sequence([torch.as_tensor(s) for s in sequences], batch_first=True, padding_value=value)

    mask = pad((row.get("attention_mask", [1] * len(row["input_ids"])) for row in rows), 0)
    labels = pad((row["labels"] for row in rows), IGNORE)
    if any("attention_mask" in row for row in rows) and labels.shape == mask.shape:  # rows that came padded
        labels = labels.masked_fill(mask == 0, IGNORE)
    return {"input_ids": pad((row["input_ids"] for row in rows), pad_id), "attention_mask": mask, "labels": labels}


def is_spread(model: Any) -> bool:
    """Whether its layers are on several devices. Then a tensor for `logits_to_keep` would be on the wrong one."""
    return len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1


def contiguous_head(model: Any) -> AbstractContextManager[object]:
    """A context for passes with `logits_to_keep`. Given that strided slice, a frozen head copies its weight per row."""
    if (head := model.get_output_embeddings()) is None:
        return nullcontext()
    return head.register_forward_pre_hook(lambda head, inputs: inputs[0].contiguous())


class Tree:
    """A prefix tree of sequences, in which a context is computed once for all of its continuations."""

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


def tree_inputs(trees: Sequence[Tree], dtype: torch.dtype, device: torch.device | None = None) -> dict[str, Tensor]:
    """A causal model's inputs, with a row for each tree. The rows end together."""
    visible = torch.eye(max(map(len, trees)), dtype=torch.bool).repeat(len(trees), 1, 1)
    for row, tree in enumerate(trees):
        visible[row, -len(tree) :, -len(tree) :] = tree.visible()
    visible = visible.to(device)
    return {
        "input_ids": pad_sequence([tree.tokens() for tree in trees], True, 0, "left").to(device),
        "position_ids": visible.sum(2) - 1,
        "attention_mask": attention_bias(visible, dtype),
    }


def is_packable(backbone: Any) -> bool:
    """Not if another library has replaced `forward`. Unsloth's, for one, has a cache and masks of its own."""
    scope = getattr(inspect.unwrap(type(backbone).forward), "__globals__", {})
    return (
        type(backbone).__module__.startswith("transformers.models.")
        and scope.get("__name__", "").startswith("transformers.models.")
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
