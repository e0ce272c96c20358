"""Greedy answers of a model that is being trained, on any back end and without a trace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ..distributed import ranks
from ..distributed.measuring import aside
from ..distributed.passes import generate_together
from ..errors import UsageError
from .chat_format import ChatFormat
from .reasoning import REASONING_TOKENS, generate_replies, generation_prompt
from .rows import Row, encode
from .sequences import by_length, contiguous_head, pad_token, padded, position_limit
from .system_prompt import find_system_prompt
from .training_rows import trains_on_chats


class Answerer:
    """A prompt is a row with `text`, which is read as it is, or with `messages`, which go in the chat template.

    Of a row with both, `text` is read if it is in the template already, or if the row is `verbatim` and the training
    data is not chats.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        device: torch.device,
        batch_size: int,
        running: Callable[[], AbstractContextManager[object]],
        training_data: Any,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """`running` gives the context of a forward pass outside the training loop. `collate` is the trainer's."""
        self._model = model
        self._inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        if self._inner is None or not self._inner.can_generate():
            kind = type(model if self._inner is None else self._inner).__name__
            raise UsageError(f"Probes need a model that generates text, and {kind} does not.")
        if not hasattr(tokenizer, "batch_decode"):
            raise UsageError("Probes are text, and the trainer has no tokenizer. Pass it as `processing_class`.")
        self._config = self._inner.config
        self._tokenizer, self._training_data, self._collate = tokenizer, training_data, collate
        self._device, self._batch_size, self._running = device, batch_size, running

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template) and not self._config.is_encoder_decoder

    @cached_property
    def system_prompt(self) -> str | None:
        """The commonest one in a sample of the training rows, unless the template would add it anyway."""
        found = find_system_prompt(self._training_data, self._tokenizer) if self.has_chat_template else None
        return next(filter(None, ranks.gather(found)), None)

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    @cached_property
    def _trains_on_chats(self) -> bool:
        return any(ranks.gather(trains_on_chats(self._training_data, self._chat_format, self._collate)))

    def answers(self, prompts: Sequence[Row], max_new_tokens: int) -> list[str | None]:
        """The first `max_new_tokens` of each answer, after any reasoning. None for one that never began.

        The ranks share the batches, which do not depend on their number, and each gets all answers.
        """
        rows = [self._tokens(prompt, max_new_tokens) for prompt in prompts]
        # One budget for all batches: a rank that waits for another keeps making passes, each at a later position.
        limit, budget = position_limit(self._config), REASONING_TOKENS
        if limit:
            budget = min(budget, limit - max(map(len, rows), default=0) - max_new_tokens)
        found: dict[int, str | None] = {}
        with aside(self._model, seed=0), torch.no_grad(), self._running(), self._contiguous_head():
            for group, _ in ranks.dealt(by_length(rows, self._batch_size)):
                answers = self._generate([rows[index] for index in group], max_new_tokens, budget)
                found.update(zip(group, answers, strict=True))
        found = {index: text for own in ranks.gather(found) for index, text in own.items()}
        return [found[index] for index in range(len(rows))]

    def _reads_text(self, prompt: Row) -> bool:
        if "text" not in prompt or "messages" not in prompt:
            return "text" in prompt
        return self._chat_format.is_chat(prompt["text"]) or (prompt["verbatim"] and not self._trains_on_chats)

    def _tokens(self, prompt: Row, max_new_tokens: int) -> list[int]:
        if self._reads_text(prompt):
            tokens = encode(self._tokenizer, prompt["text"])
        else:
            try:
                text = generation_prompt(self._tokenizer, prompt["messages"], prompt.get("chat_template_kwargs"))
            except Exception as error:  # a chat template may raise anything
                raise UsageError(f"The chat template refuses {prompt['messages']!r:.80}: {error}") from error
            tokens = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        limit = position_limit(self._config)
        if limit and len(tokens) + max_new_tokens > limit:
            asked = prompt.get("text") or prompt["messages"]
            raise UsageError(
                f"{asked!r:.80} has {len(tokens)} tokens, which leaves no room for {max_new_tokens} more in the "
                f"model's {limit}. Shorten it, or lower `max_new_tokens`."
            )
        return tokens

    def _generate(self, rows: list[list[int]], max_new_tokens: int, budget: int) -> list[str | None]:
        generate, seq2seq = partial(generate_together, self._model), self._config.is_encoder_decoder
        inputs = padded(rows, self._device, filler=pad_token(self._tokenizer), left=not seq2seq)
        replies = generate_replies(
            self._inner, self._tokenizer, inputs, max_new_tokens, generate=generate, reasoning_tokens=budget
        )
        return [reply.answer and reply.answer.strip() for reply in replies]

    def _contiguous_head(self) -> AbstractContextManager[object]:
        inner: Any = self._inner
        return nullcontext() if inner.get_output_embeddings() is None else contiguous_head(inner)
