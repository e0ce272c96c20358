"""Greedy answers of a model that is being trained, on any back end and without a trace."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import torch

from ..distributed import ranks
from ..distributed.measuring import isolated_eval
from ..errors import UsageError
from .batching import inner_model, position_limit
from .chat_format import ChatFormat
from .continuous_batching import generate_on_all_ranks
from .exchanges import ExchangeReader
from .generation import generate
from .reasoning import Reply
from .rows import Row
from .tokenization import Tokens, prompt_tokens
from .training_data import find_system_prompts, sample_rows, trains_on_chats

_SHORT_PROMPTS = 16  # fit in a batch, however small the trainer's are


class Answerer:
    """Answers probes in the form of the training data.

    A prompt is a row with `text` or `input_ids`, which are read as they are, or with `messages`, which go in the chat
    template.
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
        rows_seen: Sequence[Any] = (),
    ) -> None:
        """`running` gives the context of a forward pass outside the training loop. `collate` is the trainer's.

        The caller adds to `rows_seen` as it trains. They stand in for a stream that cannot be sampled.
        """
        self._rows_seen = rows_seen
        self._model = model
        inner = inner_model(model)
        if inner is None or not inner.can_generate():
            kind = type(model if inner is None else inner).__name__
            raise UsageError(f"This plugin needs a model that generates text, and {kind} does not.")
        if not hasattr(tokenizer, "batch_decode"):
            raise UsageError("This plugin reads text, and the trainer has no tokenizer. Pass it as `processing_class`.")
        self.language_model, self._config = inner, inner.config
        self.tokenizer, self._training_data, self._collate = tokenizer, training_data, collate
        self.device, self._batch_size, self._running = device, batch_size, running

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template) and not self._config.is_encoder_decoder

    @property
    def system_prompts(self) -> list[str]:
        """The frequent ones of the training data, commonest first. A stream's may show only as it is trained on."""
        return self._system_prompts_in(self._rows_seen) if self._sampled_prompts is None else self._sampled_prompts

    @cached_property
    def _sampled_prompts(self) -> list[str] | None:
        rows = sample_rows(self._training_data) if self.has_chat_template else ()
        return None if any(ranks.gather(rows is None)) else self._system_prompts_in(rows or ())

    def _system_prompts_in(self, rows: Iterable[Any]) -> list[str]:
        found = find_system_prompts(rows, self.tokenizer) if self.has_chat_template else []
        return list(dict.fromkeys(ranks.concat(found)))

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer)

    @cached_property
    def _trains_on_chats(self) -> bool:
        return any(ranks.gather(trains_on_chats(self._training_data, self._chat_format, self._collate)))

    def exchange_reader(self) -> ExchangeReader:
        return ExchangeReader(self.tokenizer, self.system_prompts)

    def answers(self, prompts: Sequence[Row], max_new_tokens: int) -> list[str | None]:
        """The first `max_new_tokens` of each answer, after any reasoning. None for one that never began.

        The ranks share the batches, which do not depend on their number, and each gets all answers.
        """
        rows = [self.tokens(prompt, max_new_tokens) for prompt in prompts]
        with self.running():
            options: dict[str, Any] = {"batch_size": self._batch_size, "device": self.device, "distributed": True}
            replies = generate(self._model, self.tokenizer, rows, max_new_tokens, **options)
        return [reply.answer and reply.answer.strip() for reply in replies]

    def replies(self, prompts: Sequence[Tokens], limits: Sequence[int], stops: Collection[int]) -> list[Reply]:
        """To short prompts that are tokenised already, each with its own `max_new_tokens`."""
        with self.running():
            options: dict[str, Any] = {"batch_size": max(self._batch_size, _SHORT_PROMPTS), "device": self.device}
            return generate_on_all_ranks(self._model, self.tokenizer, prompts, limits, stops, **options)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of a pass in eval mode that leaves no trace."""
        with isolated_eval(self._model, seed=0), self._running():
            yield

    def tokens(self, prompt: Row, max_new_tokens: int, *, reasoning: bool = False) -> list[int]:
        """What the model reads. An error's message goes on from "Row 3 cannot be used: ".

        With `reasoning`, the template's own default for it holds.
        """
        if "input_ids" in prompt:
            tokens = self._chat_format.without_response(prompt["input_ids"])
        elif self._reads_text(prompt):
            tokens = self._chat_format.without_response(prompt_tokens(self.tokenizer, prompt["text"]))
        else:
            options = prompt.get("chat_template_kwargs")
            tokens = prompt_tokens(self.tokenizer, prompt["messages"], options, reasoning=reasoning)
        limit = position_limit(self._config)
        if limit and len(tokens) + max_new_tokens > limit:
            raise UsageError(
                f"it has {len(tokens)} tokens, which leaves no room for {max_new_tokens} more in the model's {limit}. "
                "Shorten it, or lower `max_new_tokens`."
            )
        return tokens

    def _reads_text(self, prompt: Row) -> bool:
        if "text" not in prompt or "messages" not in prompt:
            return "text" in prompt
        return self._chat_format.is_chat(prompt["text"]) or (prompt["verbatim"] and not self._trains_on_chats)
