"""A target that is a model in this process."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ..distributed import ranks
from ..errors import NonFiniteError, UsageError
from ..isolation import eval_mode
from ..lm.batching import position_limit
from ..lm.generation import close_reasoning, generate
from ..lm.tokenization import Tokens, generation_prompt
from . import likelihood
from .config import StablePromptConfig


class LocalTarget:
    def __init__(self, model: Any, tokenizer: Any, config: StablePromptConfig) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._config = config
        self._seq2seq = getattr(model.config, "is_encoder_decoder", False)
        self._chats = bool(tokenizer.chat_template)
        self._limit = position_limit(model.config)
        self._closing: str | None = None  # of the reasoning, before classes are ranked

    def check(self, text: str, options: Sequence[str]) -> int:
        """`text` is a row's, without a prompt. It returns the positions that the row and its answer take."""
        context, continuations = self._split(text, options) if options else (self._context(text), [])
        if len(set(map(tuple, continuations))) < len(continuations):
            raise UsageError(f"the target's tokenizer gives two of {list(options)} the same tokens, so they clash.")
        answer = max(map(len, continuations), default=self._config.max_answer_tokens)
        if self._limit and len(context) + self._config.max_prompt_tokens + answer > self._limit:
            raise UsageError(
                f"its {len(context)} tokens, `max_prompt_tokens` and {answer} for the answer exceed the target's "
                f"{self._limit} positions."
            )
        return len(context) + answer

    def check_reachable(self, accepted: Sequence[str]) -> None:
        """That an exact match is possible. A limit that the user has lowered is meant to cut answers."""
        most = self._config.max_answer_tokens
        length = min(len(self._tokenizer.tokenize(answer)) for answer in accepted)
        if self._config.metric == "exact_match" and length > most >= StablePromptConfig.max_answer_tokens:
            raise UsageError(f"its output has {length} tokens, and `max_answer_tokens` is {most}. Raise that.")

    def fitted(self, prompt: str, text_of: Callable[[str], str], options: Sequence[str]) -> str:
        """As much of the prompt as leaves room for a row, whose text with a prompt `text_of` gives."""

        def is_too_long(length: int) -> bool:
            text = text_of(prompt[:length].rstrip())
            context, continuations = self._split(text, options) if options else (self._context(text), [])
            return len(context) + max(map(len, continuations), default=self._config.max_answer_tokens) > limit

        if (limit := self._limit or 0) and is_too_long(len(prompt)):
            return prompt[: bisect_left(range(1, len(prompt)), True, key=is_too_long)].rstrip()
        return prompt

    @torch.no_grad()
    def log_probabilities(self, texts: Sequence[str], options: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each text, of each of its options as the answer."""
        size, split = self._config._model_batch_size(), list(map(self._split, texts, options))
        with eval_mode(self._model):
            if self._seq2seq:
                chunks = [zip(*group, strict=True) for group in ranks.groups(split, size)]
                scores = torch.cat([likelihood.encoder_decoder(self._model, *chunk) for chunk in chunks])
            else:
                pairs = [(self._checked(context, len(each)), each) for context, own in split for each in own]
                scores = likelihood.causal(self._model, pairs, size)
        if not scores.isfinite().all():
            raise NonFiniteError("The target's log-probabilities are not finite. Load it as fp32 or bf16.")
        return list(scores.split(list(map(len, options))))

    @torch.no_grad()
    def answers(self, texts: Sequence[str]) -> list[str | None]:
        """Greedy ones, at this rank's own pace. None where the reasoning does not end."""
        size, new = self._config._model_batch_size(), self._config.max_answer_tokens
        contexts = [self._checked(self._context(text), new) for text in texts]
        return [reply.answer for reply in generate(self._model, self._tokenizer, contexts, new, batch_size=size)]

    def _rendered(self, text: str) -> str:
        return generation_prompt(self._tokenizer, [{"role": "user", "content": text}]) if self._chats else text

    def _encode(self, text: str) -> Tokens:
        return self._tokenizer(text, add_special_tokens=not self._chats, verbose=False)["input_ids"]

    def _context(self, text: str) -> Tokens:
        """Most tokenizers join a space to the word after it, so a last one would rule out every usual answer."""
        return self._encode(self._rendered(text).rstrip(" "))

    def _split(self, text: str, options: Sequence[str]) -> tuple[Tokens, list[Tokens]]:
        if self._seq2seq:
            return self._context(text), self._tokenizer(text_target=list(options))["input_ids"]
        rendered = self._rendered(text)
        if self._closing is None:
            self._closing = close_reasoning(self._tokenizer, rendered, self._model) if self._chats else ""
        rendered += self._closing
        context, wholes = self._encode(rendered.rstrip(" ")), [self._encode(rendered + each) for each in options]
        columns = zip(context, *(whole[:-1] for whole in wholes), strict=False)
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        tails = [whole[shared:] for whole in wholes]
        if any(len(short) < len(long) and long[: len(short)] == short for short in tails for long in tails):
            # "good" is always likelier than "good enough", unless the answer must also end there.
            end = self._tokenizer.eos_token if self._chats else "\n"
            tails = [self._encode(rendered + each + end)[shared:] for each in options]
        return context[:shared], tails

    def _checked(self, context: Tokens, answer: int) -> Tokens:
        if self._limit and len(context) + answer > self._limit:
            raise UsageError(
                f"A prompt and a row have {len(context)} tokens. With {answer} for the answer, they exceed the "
                f"target's {self._limit} positions. Shorten the prompt."
            )
        return context
