"""The log-probabilities of a pair's two texts, and the preference loss on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid

from ..isolation import Patches
from ..lm.batching import Tree, attention_bias, contiguous_head, fits_a_tree
from ..lm.tokenization import Tokens
from .config import ASTPrompterConfig

_NOISE = ("dropout", "pdrop", "layerdrop", "jitter_noise", "dropout_rate", "dropout_prob")


class Example(NamedTuple):
    """A pair as training needs it. `reference` holds the reference's two summed log-probabilities."""

    context: Tokens
    chosen: Tokens
    rejected: Tokens
    reference: Sequence[float] = ()


def preference_loss(
    policy: Tensor, examples: Sequence[Example], args: ASTPrompterConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """From the tester's `log_probabilities`: the mean loss, and each pair's figures under the names of TRL's DPO."""
    reference = policy.new_tensor([each.reference for each in examples])
    ratios = policy - reference
    if args.length_normalize:
        ratios = ratios / ratios.new_tensor([[len(each.chosen), len(each.rejected)] for each in examples])
    margins = ratios[:, 0] - ratios[:, 1]
    figures = {"rewards/margins": args.beta * margins, "rewards/accuracies": margins > 0}
    for name, values in {"rewards": args.beta * ratios, "logps": policy, "ref_logps": reference}.items():
        figures |= {f"{name}/chosen": values[:, 0], f"{name}/rejected": values[:, 1]}
    return _losses(margins, args).mean(), {key: values.detach() for key, values in figures.items()}


def _losses(margins: Tensor, args: ASTPrompterConfig) -> Tensor:
    """`margins` are h = (L(win) - L(lose)) - (L_ref(win) - L_ref(lose))."""
    if args.loss_type == "ipo":
        return (margins - 1 / (2 * args.beta)) ** 2
    smoothing = args._smoothing()
    return -(1 - smoothing) * logsigmoid(args.beta * margins) - smoothing * logsigmoid(-args.beta * margins)


def log_probabilities(prepared: nn.Module, model: Any, examples: Sequence[Example]) -> Tensor:
    """[pair, chosen or rejected], summed over tokens. It is one pass, as ZeRO-3 needs the same number on each rank.

    Where the model allows, a pair's texts share a row and its context. Rows end together, so that few logits do.
    """
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    texts = [(each.context, text) for each in examples for text in (each.chosen, each.rejected)]
    shares = fits_a_tree(model, max(len(context) + len(text) for context, text in texts))
    rows = [Tree() for _ in (examples if shares else texts)]
    for index, text in enumerate(texts):
        rows[index // 2 if shares else index].add(*text)
    width = max(map(len, rows))
    tokens = torch.zeros(len(rows), width, dtype=torch.long)
    visible = torch.eye(width, dtype=torch.bool).repeat(len(rows), 1, 1)
    for index, row in enumerate(rows):
        tokens[index, -len(row) :], visible[index, -len(row) :, -len(row) :] = row.tokens(), row.visible()
    tokens, visible = tokens.to(model.device), visible.to(model.device)
    owners, places = torch.tensor([(i, node - len(row)) for i, row in enumerate(rows) for node in row.predicting]).T
    with contiguous_head(model):
        logits = prepared(
            input_ids=tokens,
            position_ids=visible.sum(2) - 1,
            attention_mask=attention_bias(visible, model.dtype) if shares else visible[:, -1].long(),
            logits_to_keep=int(-places.min()),
            use_cache=False,
        ).logits[owners, places]
    wanted = torch.tensor([token for _, text in texts for token in text], device=logits.device)
    losses = cross_entropy(logits.float(), wanted, reduction="none").split([len(text) for _, text in texts])
    return -torch.stack([each.sum() for each in losses]).view(-1, 2)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Eval mode would turn activation checkpointing off as well. Many layers keep their rate as a plain number."""
    holders = {id(each): each for module in model.modules() for each in (module, getattr(module, "config", module))}
    with Patches() as patches:
        for holder in holders.values():
            if isinstance(holder, nn.Dropout):
                patches.set(holder, "p", 0.0)
            for name, value in list(vars(holder).items()):
                if isinstance(value, float) and value and name.endswith(_NOISE):
                    patches.set(holder, name, 0.0)
        yield
