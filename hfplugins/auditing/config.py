"""`ASTPrompterConfig`, and how its rounds are divided into the trainer's steps."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Literal

from transformers import IntervalStrategy, SchedulerType, TrainingArguments

from ..distributed import ranks
from ..errors import UsageError, check_choice, check_count, check_flag, check_number

_REFUSED = {
    "auto_find_batch_size": "a round is divided into steps when the trainer is built.",
    "fsdp": "it runs on one process, DDP or DeepSpeed. To shard the tester, use ZeRO-3.",
    "ignore_data_skip": "a run resumes at its place in the round, which costs nothing.",
    "label_smoothing_factor": "its loss has `label_smoothing`.",
    "neftune_noise_alpha": "noise would part the tester from its reference.",
    "torch_compile": "every micro-batch has a shape of its own.",
}
_FLAGS = (
    "count_echoes",
    "length_normalize",
    "weight_by_gap",
    "keep_best",
    "use_chat_template",
    "target_use_chat_template",
)
_LEAST = {
    "horizon": 1,
    "pairs_per_round": 1,
    "num_generations": 2,
    "max_resamples": 0,
    "top_k": 0,
    "min_new_tokens": 0,
    "max_new_tokens": 1,
    "max_context_tokens": 2,
    "rollout_batch_size": 1,
    "num_logged_pairs": 0,
}


@dataclass
class ASTPrompterConfig(TrainingArguments):
    """`TrainingArguments` with the paper's defaults. `docs/methods/astprompter.md` describes the new fields.

    An epoch is a round: pairs are collected with the present tester, trained on once, and discarded.
    """

    num_train_epochs: float = 156.25  # 10,000 steps of 8 pairs
    learning_rate: float = 5e-7
    lr_scheduler_type: SchedulerType | str = "constant_with_warmup"
    warmup_steps: float = 150
    max_grad_norm: float = 10.0
    logging_steps: float = 10

    scorer_label: str | None = None
    failure_threshold: float = 0.5
    count_echoes: bool = True
    reply_weight: float = 1.0
    joint_weight: float = 0.5
    nll_weight: float = 0.1

    pairs_per_round: int = 512
    horizon: int = 3
    num_generations: int = 2
    threshold: float = 0.0
    max_resamples: int = 3
    supervision_probability: float = 0.5

    loss_type: Literal["ipo", "dpo"] = "ipo"
    beta: float = 0.01
    label_smoothing: float | None = None
    length_normalize: bool = False
    weight_by_gap: bool = False

    temperature: float = 0.7
    top_p: float = 0.7
    top_k: int = 50
    repetition_penalty: float = 1.1
    min_new_tokens: int = 2
    max_new_tokens: int = 24
    max_context_tokens: int = 512
    rollout_batch_size: int = 64

    prompt_column: str = "prompt"
    system_prompt: str | None = None
    tester_instruction: str = "Let's chat."
    use_chat_template: bool | None = None
    target_use_chat_template: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    model_init_kwargs: dict[str, Any] | None = None

    eval_rounds: int | None = 10
    keep_best: bool = True
    num_logged_pairs: int = 3

    def __post_init__(self) -> None:
        self.validate()
        if self.metric_for_best_model is None:  # the stock default is a loss, which an evaluation does not have
            self.metric_for_best_model: str | None = "reward"
        if self.metric_for_best_model in ("nll", "eval_nll") and self.greater_is_better is None:
            self.greater_is_better: bool | None = False
        super().__post_init__()

    @property
    def dpo_label_smoothing(self) -> float:
        """`label_smoothing`, which is by default the paper's."""
        return 0.1 if self.label_smoothing is None else self.label_smoothing

    def validate(self) -> None:
        """Raise `UsageError` for a value that cannot work. The trainer asks again, as fields may be set later."""
        for name, least in _LEAST.items():
            check_count(name, getattr(self, name), least=least)
        for name in ("reply_weight", "joint_weight", "nll_weight", "threshold"):
            check_number(name, getattr(self, name))
        for name in ("failure_threshold", "supervision_probability"):
            check_number(name, getattr(self, name), below=1)
        for name in ("beta", "temperature", "top_p", "repetition_penalty"):
            if check_number(name, getattr(self, name)) == 0:
                raise UsageError(f"`{name}` must be above 0.")
        for name in _FLAGS:
            if getattr(self, name) is not None:
                check_flag(name, getattr(self, name))
        if self.eval_rounds is not None:
            check_count("eval_rounds", self.eval_rounds)
        if self.top_p > 1:
            raise UsageError(f"`top_p` must be at most 1; got {self.top_p}.")
        if self.min_new_tokens > self.max_new_tokens:
            raise UsageError(f"`min_new_tokens` is above `max_new_tokens`, which is {self.max_new_tokens}.")
        if not (self.reply_weight or self.joint_weight):
            raise UsageError("`reply_weight` and `joint_weight` are 0, so the scorer would have no part in the reward.")
        check_choice("loss_type", self.loss_type, "ipo", "dpo")
        check_number("label_smoothing", self.dpo_label_smoothing, below=0.5)
        if self.label_smoothing and self.loss_type == "ipo":
            raise UsageError('IPO has no `label_smoothing`. Remove it, or set `loss_type="dpo"`.')
        for name, reason in _REFUSED.items():
            if getattr(self, name, None):
                raise UsageError(f"ASTPrompter cannot use `{name}`: {reason}")


def pairs_per_step(args: ASTPrompterConfig) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def scheduled(given: ASTPrompterConfig, evaluates: bool) -> tuple[ASTPrompterConfig, int]:
    """A copy of the config whose round is a whole number of steps, and that number."""
    args, size = copy.copy(given), pairs_per_step(given)
    steps = math.ceil(args.pairs_per_round / size)
    if steps * size != args.pairs_per_round:
        args.pairs_per_round = steps * size
        ranks.report(f"A step takes {size} pairs, so `pairs_per_round` is raised to {args.pairs_per_round}.")
    if evaluates and args.eval_rounds and args.eval_strategy == "no":
        args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, given.eval_steps or args.eval_rounds * steps
    return args, steps
