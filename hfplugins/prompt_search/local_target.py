"""A target that is a model in this process."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import NonFiniteError, UsageError
from ..lm.batching import position_limit
from ..lm.chat_template import generation_prompt, prompt_and_response
from ..lm.generation import close_reasoning, generate
from ..lm.logprobs import sequence_logprobs
from ..lm.reasoning import reasoning_off
from ..lm.rows import shared_length
from ..lm.tokenization import Tokens, encode, encode_chat, encode_piece
from .config import MODEL_BATCH_SIZE, StablePromptConfig
from .target import Outcome, Outcomes, Target
from .task import Example

_ANSWERS = 4  # of a row, whose likelihood is looked at. A row may accept hundreds


class LocalTarget(Target):
    """A causal or encoder-decoder model, which ranks options by their log-probability or answers greedily."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: StablePromptConfig,
        running: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        super().__init__(config)
        self._model, self._tokenizer, self._running = model, tokenizer, running
        self._batch_size = config.target_batch_size or MODEL_BATCH_SIZE
        self._seq2seq = getattr(model.config, "is_encoder_decoder", False)
        self._chats = bool(tokenizer.chat_template)
        self._limit = position_limit(model.config) or math.inf
        self._closing: str | None = None  # of the reasoning, before options are ranked
        self._longest = 0, Example("", ())  # of the checked examples, after its length

    def running(self) -> AbstractContextManager[object]:
        return self._running()

    def check_example(self, example: Example) -> None:
        most = self.config.max_answer_tokens
        # A limit that the user has lowered is meant to cut answers.
        if not example.options and self.config.metric == "exact_match" and most >= StablePromptConfig.max_answer_tokens:
            length = min(len(self._tokenizer.tokenize(answer)) for answer in example.answers)
            if length > most:
                raise UsageError(f"its output has {length} tokens, and `max_answer_tokens` is {most}. Raise that.")
        context, answer = self._lengths("", example)
        if context + self.config.max_prompt_tokens + answer > self._limit:
            raise UsageError(
                f"its {context} tokens, `max_prompt_tokens` and {answer} for the answer exceed the target's "
                f"{self._limit} positions."
            )
        if context + answer > self._longest[0]:
            self._longest = context + answer, example

    def truncate(self, prompt: str) -> str:
        def is_too_long(characters: int) -> bool:
            return sum(self._lengths(prompt[:characters].rstrip(), self._longest[1])) > self._limit

        if is_too_long(len(prompt)):
            return prompt[: bisect_left(range(1, len(prompt)), True, key=is_too_long)].rstrip()
        return prompt

    def outcomes(self, texts: Sequence[str], examples: Sequence[Example], *, in_race: bool) -> Outcomes:
        if examples[0].options:
            return list(map(_rank_options, self.log_probabilities(texts, [e.options for e in examples]), examples))
        graded = list(map(self.grade, self.answers(texts), examples))
        if not in_race:
            return graded
        found = zip(graded, self.likelihoods(texts, [example.answers for example in examples]), strict=True)
        return [outcome and replace(outcome, likelihood=likelihood) for outcome, likelihood in found]

    def likelihoods(self, texts: Sequence[str], answers: Sequence[Sequence[str]]) -> list[float]:
        """For each text, the geometric mean probability of the tokens of its likeliest answer, its end included."""
        most = self.config.max_answer_tokens
        splits = [self._split(text, own[:_ANSWERS], ended=True) for text, own in zip(texts, answers, strict=True)]
        splits = [(context, [each[:most] for each in own]) for context, own in splits]
        return [
            float((scores / torch.tensor(list(map(len, own)))).max().exp())
            for scores, (_, own) in zip(self._summed(splits), splits, strict=True)
        ]

    def log_probabilities(self, texts: Sequence[str], options: Sequence[Sequence[str]]) -> list[Tensor]:
        """For each text, the log-probability of each of its options as the answer."""
        return self._summed(list(map(self._split, texts, options)))

    def answers(self, texts: Sequence[str]) -> list[str | None]:
        """The greedy answer to each text, or None where the reasoning does not end."""
        contexts, most = list(map(self._context, texts)), self.config.max_answer_tokens
        self._check_length(max(map(len, contexts)) + most)
        replies = generate(self._model, self._tokenizer, contexts, most, batch_size=self._batch_size)
        return [reply.answer for reply in replies]

    def _summed(self, splits: Sequence[tuple[Tokens, list[Tokens]]]) -> list[Tensor]:
        pairs = [(context, each) for context, own in splits for each in own]
        if not self._seq2seq:
            self._check_length(max(len(context) + len(continuation) for context, continuation in pairs))
        scores = sequence_logprobs(self._model, pairs, self._batch_size)
        if not scores.isfinite().all():
            raise NonFiniteError("The target's log-probabilities are not finite. Load it as fp32 or bf16.")
        return list(scores.split([len(own) for _, own in splits]))

    def _lengths(self, prompt: str, example: Example) -> tuple[int, int]:
        """The tokens that the target reads, and the most that its answer can have."""
        text, options = self.text(prompt, example), example.options
        if not options:
            return len(self._context(text)), self.config.max_answer_tokens
        context, continuations = self._split(text, options)
        if not prompt and len(set(map(tuple, continuations))) < len(options):
            raise UsageError(f"the target's tokenizer gives two of {list(options)} the same tokens, so they clash.")
        return len(context), max(map(len, continuations))

    def _rendered(self, text: str) -> str:
        return generation_prompt(self._tokenizer, [{"role": "user", "content": text}]) if self._chats else text

    def _encode(self, text: str) -> Tokens:
        return (encode_chat if self._chats else encode)(self._tokenizer, text)

    def _context(self, text: str) -> Tokens:
        """Most tokenizers join a space to the word after it, so a last one would rule out every usual answer."""
        return self._encode(self._rendered(text).rstrip(" "))

    def _split(self, text: str, options: Sequence[str], *, ended: bool = False) -> tuple[Tokens, list[Tokens]]:
        """The tokens of the context, and those with which each option continues it."""
        if self._seq2seq:
            return self._context(text), self._tokenizer(text_target=list(options))["input_ids"]
        rendered = self._rendered(text)
        if self._closing is None:
            self._closing = close_reasoning(self._tokenizer, rendered, self._model) if self._chats else ""
        rendered += self._closing
        context, wholes = self._encode(rendered.rstrip(" ")), [self._encode(rendered + each) for each in options]
        shared = min(shared_length(context, whole[:-1]) for whole in wholes)
        tails = [whole[shared:] for whole in wholes]
        # "good" is always likelier than "good enough", unless the answer must also end there.
        if ended or any(len(short) < len(long) and long[: len(short)] == short for short in tails for long in tails):
            tails = [self._encode(rendered + each + self._end)[shared:] for each in options]
        return context[:shared], tails

    @cached_property
    def _end(self) -> str:
        """What follows a finished answer. In Gemma's chats, for one, that is not the tokenizer's EOS."""
        if not self._chats:
            return "\n"
        tokenizer, chat = (
            self._tokenizer,
            [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
        )
        closing = prompt_and_response(tokenizer, chat, reasoning_off(tokenizer))[1].rpartition("Hello")[2]
        special = (tokenizer.added_tokens_decoder.get(token) for token in encode_piece(tokenizer, closing))
        return str(next(filter(None, special), tokenizer.eos_token))

    def _check_length(self, length: int) -> None:
        if length > self._limit:
            raise UsageError(
                f"A prompt, a row and its answer have {length} tokens, which exceed the target's {self._limit} "
                "positions. Shorten the prompt."
            )


def _rank_options(log_probabilities: Tensor, example: Example) -> Outcome:
    if example.label is None:
        return Outcome(0.0)
    others = log_probabilities.log_softmax(0).tolist()
    true = others.pop(example.label)
    return Outcome(float(true > max(others)), math.exp(true) - math.exp(max(others)), true)
