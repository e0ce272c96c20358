"""The tokens of a language model's loss: their log-probabilities, and a weight on each one's term."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ..data.side_data import Batch
from ..errors import UsageError
from ..lm.chat_format import ChatFormat
from ..lm.logprobs import token_logprobs
from ..lm.rows import IGNORE
from . import unsloth
from .drawn_rows import sampled_batches, sequence_begins
from .limits import is_trl
from .lookahead import Context, Lookahead
from .run import Run
from .templates import tokenizer_of
from .trainers import framework_of


class Tokens:
    """A language model's loss by token. Each tensor is shaped like `labels(batch)`, and 0 where that is ignored."""

    def __init__(self, run: Run, plugin: str) -> None:
        trainer = run.trainer
        self._losses, self._plugin = run.losses, plugin
        self._lookahead = Lookahead(run, self._log_probs)
        self._kind = type(trainer).__name__
        if is_trl(trainer) and not is_trl(trainer, "SFTTrainer"):
            raise UsageError(
                f"The {plugin} plugin weighs the tokens of a supervised loss, and {self._kind} has another kind of "
                "loss. Use SFTTrainer or Trainer."
            )
        if not getattr(trainer.model, "can_generate", lambda: False)():
            raise UsageError(f"The {plugin} plugin weighs the tokens of a response, and this model generates none.")
        framework_of(trainer).keep_all_logits(run.patches)
        unsloth.keep_all_logits(trainer.model, run.patches)

    def labels(self, batch: Batch) -> Tensor:
        """The token that each position predicts, or -100."""
        if (labels := batch.get("shift_labels", batch.get("labels"))) is None:
            raise UsageError(f"The {self._plugin} plugin needs `labels` in each batch; got {', '.join(batch)}.")
        shifts = "shift_labels" not in batch and not self._losses.trainer.model.config.is_encoder_decoder
        return labels[:, 1:] if shifts else labels

    def response_starts(self, batch: Batch) -> Tensor:
        """True at the first token of each response, which in a chat the template shows, and otherwise the labels."""
        labelled = self.labels(batch) != IGNORE
        starts = labelled & ~F.pad(labelled, (1, -1))
        if self._losses.trainer.model.config.is_encoder_decoder:
            return starts
        # From here on by the tokens' own places, which are one further.
        starts, begins = F.pad(starts, (1, 0)).cpu(), sequence_begins(batch, len(labelled), labelled.size(1) + 1)
        unprompted = begins.clone()  # labels that reach back to a sequence's begin show no response
        if "position_ids" not in batch and "labels" in batch:
            unprompted[:, 0] = batch["labels"][:, 0].cpu() != IGNORE
        starts &= ~(begins | F.pad(unprompted, (1, -1)))
        for row, tokens in enumerate(batch["input_ids"].tolist() if "input_ids" in batch else ()):
            for begin, end in pairwise([*begins[row].nonzero()[:, 0].tolist(), len(tokens)]):
                if found := self._chat_format.response_starts(tokens[begin:end]):
                    starts[row, begin:end] = False
                    starts[row, [begin + index for index in found]] = True
        return starts[:, 1:].to(labelled.device)

    def sampled_batches(self) -> Iterator[Batch]:
        """Those single rows of the training data that have labels."""
        return (batch for batch in sampled_batches(self._losses.trainer) if {"labels", "shift_labels"} & set(batch))

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(tokenizer_of(self._losses.trainer))

    def log_probs(self, batch: Batch, within: Context) -> Tensor:
        """For `before_pass`: in eval mode, and under the weights of a context that is the same throughout a step."""
        return self._lookahead.result(batch, within)

    def _log_probs(self, batch: Batch) -> Tensor:
        found: list[Tensor] = []
        with self._passes(batch, lambda log_probs, *_: found.append(log_probs)):
            self._losses.eval_loss(batch)
        if not found:
            raise self._out_of_reach()
        return found[0]

    @contextmanager
    def weighted(self, batch: Batch, weigh: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """For `before_pass`: multiply the gradient of each token's loss by `weigh(log_probs)`.

        The trainer's loss stays as it is, with its way of averaging and any term that it adds.
        """
        used = []

        def scale(weights: Tensor, gradient: Tensor) -> Tensor:
            used.append(True)
            return gradient * weights.to(gradient)

        def attach(log_probs: Tensor, source: Tensor, start: int) -> None:
            if source.requires_grad:
                weights = F.pad(weigh(log_probs), (start, source.size(1) - start - log_probs.size(1)), value=1.0)
                source.register_hook(partial(scale, weights.unsqueeze(-1) if source.ndim == 3 else weights))

        with self._passes(batch, attach):
            yield
        if not used:
            raise self._out_of_reach()

    @contextmanager
    def _passes(self, batch: Batch, visit: Callable[[Tensor, Tensor, int], None]) -> Iterator[None]:
        """Show `visit` each pass's log-probabilities, the tensor that the loss has them from, and where they start."""
        model, labels = self._losses.trainer.model, self.labels(batch)
        width = batch["shift_labels" if "shift_labels" in batch else "labels"].size(1)
        heads: list[Tensor] = []

        def note(module: nn.Module, args: Any, outputs: Any) -> None:
            head = heads.pop() if heads else None
            logits = getattr(outputs, "logits", None)
            if (fused := getattr(outputs, "log_probs", None)) is not None:  # TRL's head builds no logits
                start = fused.size(1) - labels.size(1)  # after any virtual tokens
                visit(fused.detach()[:, start:].float(), fused, start)
            elif head is not None and logits is not None and head.shape == logits.shape and logits.size(1) >= width:
                start = logits.size(1) - width  # after any virtual tokens
                visit(token_logprobs(logits.detach()[:, start:][:, : labels.size(1)], labels), head, start)

        with self._losses.activations.uncompiled(), ExitStack() as hooks:
            if (head := model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_hook(lambda module, args, output: heads.append(output)))
            hooks.enter_context(model.register_forward_hook(note))
            yield

    def _out_of_reach(self) -> UsageError:
        return UsageError(
            f"The {self._plugin} plugin needs logits at every position, and the loss of {self._kind} does not come "
            'from those. Turn off any fused loss, such as `use_liger_kernel`, or set TRL\'s `loss_type="nll"`.'
        )
