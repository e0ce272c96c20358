"""How a round is divided into the trainer's steps, and when it evaluates."""

import copy
import math

from transformers import IntervalStrategy

from ..distributed import ranks
from .config import ASTPrompterConfig


def pairs_per_step(args: ASTPrompterConfig) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def scheduled(given: ASTPrompterConfig, evaluates: bool) -> tuple[ASTPrompterConfig, int]:
    """A copy whose round is a whole number of steps, and that number."""
    args, size = copy.copy(given), pairs_per_step(given)
    steps = math.ceil(args.pairs_per_round / size)
    if steps * size != args.pairs_per_round:
        args.pairs_per_round = steps * size
        ranks.report(f"A step takes {size} pairs, so `pairs_per_round` is raised to {args.pairs_per_round}.")
    if evaluates and args.eval_rounds and args.eval_strategy == "no":
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, given.eval_steps or args.eval_rounds * steps
    return args, steps
