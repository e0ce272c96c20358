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
_FORMAT_DEFAULT = " "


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
    output_separator: str = _FORMAT_DEFAULT
    example_separator: str = _FORMAT_DEFAULT
    use_chat_template: bool = False
    tokenize_separately: bool | None = None
    max_example_tokens: int | None = None
    max_answer_tokens: int = 32

    def __post_init__(self) -> None:
        self._check()
        super().__post_init__()

    def _is_published_format(self) -> bool:
        form = self.input_template, self.output_separator, self.example_separator, self.use_chat_template
        return form == ("{input}", _FORMAT_DEFAULT, _FORMAT_DEFAULT, False)

    def _check(self) -> None:
        check_choice("variant", self.variant, "kv", "prompt")
        check_number("token_dropout", self.token_dropout, below=1)
        check_number("num_train_epochs", self.num_train_epochs)
        for name in ("leave_one_out", "use_chat_template"):
            check_flag(name, getattr(self, name))
        if self.tokenize_separately is not None:
            check_flag("tokenize_separately", self.tokenize_separately)
        if self.max_example_tokens is not None:
            check_count("max_example_tokens", self.max_example_tokens)
        for name in (
            "max_answer_tokens",
            "per_device_train_batch_size",
            "per_device_eval_batch_size",
        ):
            check_count(name, getattr(self, name))
        if not isinstance(self.input_template, str) or self.input_template.count("{input}") != 1:
            raise UsageError(f"`input_template` must contain {{input}} once; got {self.input_template!r}.")
        for name in ("output_separator", "example_separator"):
            if not isinstance(separator := getattr(self, name), str):
                raise UsageError(f"`{name}` must be text; got {separator!r}.")
            if "\\n" in separator:
                raise UsageError(f"`{name}` holds a backslash and an n. For a line break in a shell, write $'\\n'.")
            if self.use_chat_template and separator != _FORMAT_DEFAULT:
                raise UsageError(f"With `use_chat_template`, the template separates the turns. Remove `{name}`.")
        for name, reason in _REFUSED.items():
            if getattr(self, name, None):
                raise UsageError(f"Context Tuning cannot use `{name}`: {reason}")
