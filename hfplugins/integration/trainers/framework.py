"""What a framework may change about a trainer."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from transformers import Trainer

from ...errors import UsageError
from ...isolation import Patches
from ...lm.rows import Messages

_SAMPLE: Messages = [{"role": role, "content": f"{{{{ {role} }}}}"} for role in ("user", "assistant", "user")]


class ChatTemplate(NamedTuple):
    """Stands in for a tokenizer's `chat_template` and `apply_chat_template`."""

    source: str
    apply: Callable[..., str]


class Framework:
    """The stock behaviour."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def check(self) -> None:
        """Refuse a trainer whose batches or loss the plugins would misread."""

    def chat_template(self, tokenizer: Any) -> ChatTemplate | None:
        """The template of the training rows, if it is not the tokenizer's."""
        return None

    def length_limit(self) -> int | None:
        """The most tokens in a training row."""
        return getattr(self.trainer.args, "max_length", None)

    def packs(self) -> bool:
        """Whether a training row is several examples, joined up to the length limit."""
        return bool(getattr(self.trainer.args, "packing", False))

    def collates_plain_rows(self) -> bool:
        """Whether its collator takes rows of tokens and labels, any number at a time, and keeps them apart."""
        return True

    def counts_epochs(self) -> bool:
        """Whether the user gave the run's length in epochs, so that a plugin's own steps add to it."""
        return self.trainer.args.max_steps < 0

    def places_itself_in_epochs(self) -> bool:
        """Whether its loop works out from an epoch's length where it is, so that no steps can be added."""
        return False

    def stored_rows(self) -> Any:
        """The training rows, in a form that can be read without encoding them."""
        return self.trainer.train_dataset

    def mute_metrics(self, patches: Patches) -> None:
        """Keep a plugin's passes out of running metrics that are objects, which `preserved_attributes` shares."""

    def keep_all_logits(self, patches: Patches) -> None:
        """Have the loss computed from the logits and labels of every position."""

    def generating(self) -> AbstractContextManager[object]:
        """The context in which the model takes a cache."""
        return nullcontext()

    def keep_final_weights(self) -> None:
        """A plugin may have changed them since the last checkpoint. Most scripts go on to save them."""

    def _unsupported(self, framework: str, supported: str) -> UsageError:
        return UsageError(
            f"Plugins work with {framework}'s {supported}. They cannot read the batches or the loss of its "
            f"{type(self.trainer).__name__}. Use TRL's trainer for this stage, or train it without plugins."
        )


def coded_template(apply: Callable[..., str], thinking: str = "") -> ChatTemplate:
    """For a template that is Python. A sample chat is its source, by which templates are told apart.

    `thinking` is the marker that opens reasoning, if the template has a switch for that.
    """
    sample = apply(_SAMPLE, add_generation_prompt=True)
    return ChatTemplate(sample + f"{{# enable_thinking {thinking} #}}" * bool(thinking), apply)
