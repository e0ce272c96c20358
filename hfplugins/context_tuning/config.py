"""`ContextTuningConfig`."""

from dataclasses import dataclass
from typing import Literal

from transformers import SchedulerType, TrainingArguments

from ..errors import UsageError, check_choice, check_count, check_flag, check_number

_SMALLER_BATCHES = "Lower `per_device_train_batch_size`, which leaves the update as it is."
_REFUSED = {
    "activation_checkpointing": f"checkpointed layers drop the cache. {_SMALLER_BATCHES}",
    "gradient_checkpointing": f"checkpointed layers drop the cache. {_SMALLER_BATCHES}",
    "auto_find_batch_size": f"the micro-batches are fixed when the trainer is built. {_SMALLER_BATCHES}",
    "fsdp": "it runs on one process, DDP or DeepSpeed. To shard the model, use ZeRO-3.",
    "torch_compile": "every micro-batch has a shape of its own.",
    "label_smoothing_factor": "its loss is plain cross-entropy.",
    "neftune_noise_alpha": "its noise is `token_dropout`.",
}


@dataclass
class ContextTuningConfig(TrainingArguments):
    """`TrainingArguments` with the paper's defaults. `docs/methods/context-tuning.md` describes the new fields.

    An epoch is one optimizer step over all demonstrations, so the trainer sets `gradient_accumulation_steps`.
    """

    num_train_epochs: float = 200
    learning_rate: float = 1e-3
    lr_scheduler_type: SchedulerType | str = "cosine"
    logging_steps: float = 10

    variant: Literal["kv", "prompt"] = "kv"
    leave_one_out: bool = True
    token_dropout: float = 0.05

    input_column: str = "input"
    output_column: str = "output"
    options_column: str | None = "options"
    input_template: str = "{input}"
    output_separator: str = " "
    example_separator: str = " "
    use_chat_template: bool = False
    tokenize_separately: bool | None = None
    max_example_tokens: int | None = None
    max_answer_tokens: int = 32

    def __post_init__(self) -> None:
        check_config(self)
        super().__post_init__()


def check_config(args: ContextTuningConfig) -> None:
    """Raise for a setting that Context Tuning cannot use."""
    check_choice("variant", args.variant, "kv", "prompt")
    check_number("token_dropout", args.token_dropout, below=1)
    check_number("num_train_epochs", args.num_train_epochs)
    for name in ("leave_one_out", "use_chat_template"):
        check_flag(name, getattr(args, name))
    if args.tokenize_separately is not None:
        check_flag("tokenize_separately", args.tokenize_separately)
    if args.max_example_tokens is not None:
        check_count("max_example_tokens", args.max_example_tokens)
    for name in ("max_answer_tokens", "per_device_train_batch_size", "per_device_eval_batch_size"):
        check_count(name, getattr(args, name))
    if not isinstance(args.input_template, str) or args.input_template.count("{input}") != 1:
        raise UsageError(f"`input_template` must contain {{input}} once; got {args.input_template!r}.")
    for name in ("output_separator", "example_separator"):
        if not isinstance(separator := getattr(args, name), str):
            raise UsageError(f"`{name}` must be text; got {separator!r}.")
        if "\\n" in separator:
            raise UsageError(f"`{name}` holds a backslash and an n. For a line break in a shell, write $'\\n'.")
        if args.use_chat_template and separator != " ":
            raise UsageError(f"With `use_chat_template`, the template separates the turns. Remove `{name}`.")
    if args.push_to_hub:
        check_visibility(args.hub_private_repo)
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise UsageError(f"Context Tuning cannot use `{name}`: {reason}")


def check_visibility(private: bool | None) -> None:
    """Raise unless the user has said who may see a pushed context. The Hub's default is everyone."""
    if private is None:
        raise UsageError(
            "The demonstrations' text can be read back from a tuned context, so pushing it shares them. Set "
            "`hub_private_repo` to True, or to False if they may be public."
        )
