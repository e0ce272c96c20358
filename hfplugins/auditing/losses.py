"""The log-probabilities of a pair's two texts, and the preference loss on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ..isolation import Patches
from ..lm.logprobs import batch_logprobs
from ..lm.tokenization import Tokens
from .config import ASTPrompterConfig

_NOISE = ("dropout", "pdrop", "layerdrop", "jitter_noise", "dropout_rate", "dropout_prob")


class Example(NamedTuple):
    """A tokenised preference pair. `ref_logps` are the reference model's `pair_logprobs`."""

    context: Tokens
    chosen: Tokens
    rejected: Tokens
    ref_logps: Sequence[float] = ()
    weight: float = 1.0  # of its loss


def preference_loss(
    policy: Tensor, examples: Sequence[Example], args: ASTPrompterConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """The mean loss for the tester's `pair_logprobs`, and each pair's metrics under the names of TRL's DPO."""
    reference = policy.new_tensor([each.ref_logps for each in examples])
    ratios = policy - reference
    if args.length_normalize:
        ratios = ratios / ratios.new_tensor([[len(each.chosen), len(each.rejected)] for each in examples])
    margins = ratios[:, 0] - ratios[:, 1]
    metrics = {"rewards/margins": args.beta * margins, "rewards/accuracies": margins > 0}
    for name, values in {"rewards": args.beta * ratios, "logps": policy, "ref_logps": reference}.items():
        metrics |= {f"{name}/chosen": values[:, 0], f"{name}/rejected": values[:, 1]}
    losses = _losses(margins, args) * margins.new_tensor([each.weight for each in examples])
    return losses.mean(), {key: values.detach() for key, values in metrics.items()}


def _losses(margins: Tensor, args: ASTPrompterConfig) -> Tensor:
    """`margins` are h = (L(win) - L(lose)) - (L_ref(win) - L_ref(lose))."""
    if args.loss_type == "ipo":
        return (margins - 1 / (2 * args.beta)) ** 2
    smoothing = args.dpo_label_smoothing
    return -(1 - smoothing) * logsigmoid(args.beta * margins) - smoothing * logsigmoid(-args.beta * margins)


def pair_logprobs(model: Any, examples: Sequence[Example], forward: nn.Module | None = None) -> Tensor:
    """[pair, chosen or rejected], summed over tokens. `forward` is the model as its engine wraps it."""
    groups = [[(each.context, each.chosen), (each.context, each.rejected)] for each in examples]
    return batch_logprobs(model, groups, forward).view(-1, 2)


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
