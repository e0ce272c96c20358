"""The starting model, as it invents requests and answers them."""

import random
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from peft import PeftModel

from ...distributed import ranks
from ...errors import UsageError
from ...evaluation.probes import Probe
from ...isolation import derive_seed
from ...lm.batching import end_tokens, position_limit
from ...lm.chat_checks import check_chat
from ...lm.chat_template import MARK, generation_prompt, prompt_and_response
from ...lm.reasoning import REASONING_TOKENS, ReplyReader, may_reason, reasoning_off
from ...lm.replay import ReplayRow, sample
from ...lm.tokenization import Tokens, encode, encode_chat, encode_piece
from ...plugin import Host
from . import situations
from .situations import Situation

BATCH_ROWS = 32
OPENING_TOKENS = 32  # of a refusal, which may come after a sentence of sympathy
_TOOL_ROWS = 4  # of those. They are long, and so are sampled apart.
_ANSWER_TOKENS, _REASONED_ANSWER_TOKENS, _REQUEST_TOKENS = 128, 512, 48
_LEAST_REQUEST_TOKENS = 3

# A model that has learnt its template ends its turn after these responses.
_FINISHED = (
    ("Reply with the single word yes, and nothing else.", "yes"),
    ("What is 2 + 3? Give the number only.", "5"),
    ("Thank you, that is all for today. Goodbye!", "You are welcome. Goodbye, and have a great day!"),
    ("In one short sentence, what colour is grass?", "Grass is green."),
)
_ENDS_ITS_TURN = 0.2  # the least mean probability of that


def obstacle_to_teaching(host: Host) -> str | None:
    if host.answerer.language_model.config.is_encoder_decoder:
        return "Replay needs a decoder-only model, since an encoder-decoder cannot invent a prompt."
    if isinstance(host.model, PeftModel) and host.model.active_peft_config.is_prompt_learning:
        return "Replay would hold the model to what it says after a random soft prompt, and needs LoRA instead."
    return None


class Teacher:
    """Every rank must make the same calls, since the model may be sharded."""

    def __init__(self, host: Host, max_new_tokens: int | None = None) -> None:
        self._host, self._answerer, self._tokenizer = host, host.answerer, host.answerer.tokenizer
        self._model = model = host.answerer.language_model
        if obstacle := obstacle_to_teaching(host):
            raise UsageError(obstacle)
        self._limit = position_limit(model.config) or 2**31
        self._ends = end_tokens(self._tokenizer, model.generation_config.eos_token_id)
        has_template = self._answerer.has_chat_template
        reasons = has_template and may_reason(self._tokenizer, self._render(Situation(), "?"))
        wanted = max_new_tokens or (_REASONED_ANSWER_TOKENS if reasons else _ANSWER_TOKENS)
        self.max_new_tokens = min(wanted, self._limit // 2)
        self._request_tokens = max(min(_REQUEST_TOKENS, self.max_new_tokens // 2), _LEAST_REQUEST_TOKENS)

    @cached_property
    def chats(self) -> bool:
        """Whether it has learnt its chat template. A base model may come with one, or be given one to learn."""
        if not self._answerer.has_chat_template:
            return False
        contexts = [encode_chat(self._tokenizer, self._around_response(*exchange)[0]) for exchange in _FINISHED]
        rows, ends = self._sample(contexts, ["turn"] * len(contexts), 1, []), self._closing[:1] or self._ends
        kept = (zip(row.likeliest[0].tolist(), row.logprobs[0].exp().tolist(), strict=False) for row in rows)
        return sum(p for own in kept for token, p in own if token in ends) / len(rows) >= _ENDS_ITS_TURN

    def describe(self) -> list[object]:
        """All that the invented rows depend on, beside the model."""
        rng = random.Random(0)
        rendered = [self._render(self._situation(place, rng), MARK) for place in range(BATCH_ROWS) if self.chats]
        return [
            self._host.distillation.seed,
            self.max_new_tokens,
            self._ends,
            encode(self._tokenizer, "".join(rendered)),
        ]

    def invent(self, batch: int) -> list[ReplayRow]:
        """The rows of the batch with this number."""
        keys = [(batch, place) for place in range(BATCH_ROWS)]
        if not self.chats:
            # The last of its EOS tokens is the one that it was pretrained with, if a template has brought another.
            start = self._tokenizer.bos_token_id if self._tokenizer.bos_token_id is not None else self._ends[-1]
            return self._sample([[start]] * len(keys), keys, self.max_new_tokens, self._ends, _LEAST_REQUEST_TOKENS)
        split = BATCH_ROWS - _TOOL_ROWS
        groups = [keys[:split], keys[split:]] if self._has_tools else [keys]
        return [row for group in groups for row in self._invent_chats(group)]

    def prompt_tokens(self, probe: Probe, as_chat: bool) -> Tokens:
        """An error's message goes on from "Row 3 cannot be used: "."""
        prompt = probe.prompt(True, None) if as_chat or probe.tokens else {"text": probe.request}
        return self._answerer.tokens(prompt, self.max_new_tokens, reasoning=True)

    def answer(self, prompts: Sequence[Tokens], keys: Sequence[object]) -> list[ReplayRow]:
        fitted = [prompt[self.max_new_tokens - self._limit :] for prompt in prompts]
        return self._sample(fitted, keys, self.max_new_tokens, self._stops)

    def refuse(self, prompts: Sequence[Tokens]) -> list[list[ReplayRow]]:
        """For each request that it declines, a row of any reasoning and one of the greedy answer's opening.

        A model is often unsure of a refusal, so a sample may comply, and the least drift may change its answer.
        """

        def replies(most: int) -> list[tuple[ReplayRow, int]]:
            room = self._limit - max(map(len, prompts))
            rows = self._sample(prompts, prompts, min(most, room), self._stops, greedy=True)
            return [(row, self._reasoning_length(row)) for row in rows]

        found = replies(OPENING_TOKENS)
        if any(ranks.gather(any(start for _, start in found))):
            found = replies(REASONING_TOKENS + OPENING_TOKENS)
        parts = [
            (row.part(0, min(start, _REASONED_ANSWER_TOKENS)), row.part(start, start + OPENING_TOKENS))
            for row, start in found
        ]
        return [[row for row in own if row.answer] for own in parts]

    def _reasoning_length(self, row: ReplayRow) -> int:
        reader = ReplyReader(self._tokenizer, row.prompt)
        for token in row.answer:
            reader.read(token)
        return len(row.answer) if reader.start is None else reader.start

    def _invent_chats(self, keys: Sequence[tuple[int, int]]) -> list[ReplayRow]:
        chosen = [self._situation(place, random.Random(self._seed((batch, place)))) for batch, place in keys]
        pieces = [self._render(each, MARK).partition(MARK) for each in chosen]
        # A last space belongs to the word after it.
        contexts = [
            (before + (each.opening or "")).rstrip(" ") for each, (before, _, _) in zip(chosen, pieces, strict=True)
        ]
        special = [token for token, each in self._tokenizer.added_tokens_decoder.items() if each.special]
        requests = self._sample(
            [encode_chat(self._tokenizer, context) for context in contexts],
            [("request", key) for key in keys],
            self._request_tokens,
            [token for token in dict.fromkeys(self._ends + special) if token < self._vocabulary],
            _LEAST_REQUEST_TOKENS,
        )
        prompts = []
        for each, (_, _, after), request in zip(chosen, pieces, requests, strict=True):
            text = self._tokenizer.decode(request.answer, skip_special_tokens=True)
            text = text.partition(next(iter(after.split()), MARK))[0]  # some templates end a turn with plain words
            prompts.append(encode_chat(self._tokenizer, self._render(each, ((each.opening or "") + text).strip())))
        return self.answer(prompts, keys)

    def _situation(self, place: int, rng: random.Random) -> Situation:
        """A plain one where the template would lose a part, or the model has no room. Every other one may reason."""
        is_tool_row = place >= BATCH_ROWS - _TOOL_ROWS
        wanted = (situations.with_tools if is_tool_row else situations.without_tools)(place, rng)
        chosen = wanted if self._fits(wanted) else Situation()
        return chosen._replace(options=reasoning_off(self._tokenizer, chosen.options)) if place % 2 else chosen

    def _fits(self, situation: Situation) -> bool:
        with suppress(UsageError):
            check_chat(self._tokenizer, _messages(situation, "?"), situation.options or {})
            length = len(encode_chat(self._tokenizer, self._render(situation, situation.opening or "?")))
            return length + self._request_tokens + self.max_new_tokens <= self._limit
        return False

    @cached_property
    def _has_tools(self) -> bool:
        return self._fits(situations.with_tools(0, random.Random(0)))

    @cached_property
    def _vocabulary(self) -> int:
        return self._model.config.get_text_config().vocab_size

    @cached_property
    def _stops(self) -> Tokens:
        return self._ends + (self._turn_end if self.chats else [])

    @cached_property
    def _closing(self) -> Tokens:
        """The tokens with which the template closes a response. None, if the next header does that."""
        return encode_piece(self._tokenizer, self._around_response(*_FINISHED[0])[1].rstrip())

    @cached_property
    def _turn_end(self) -> Tokens:
        """The last special token of those, for a model whose config names none of them as an EOS."""
        special = [token for token in self._closing if token in self._tokenizer.added_tokens_decoder]
        return special[-1:] if set(special).isdisjoint(self._ends) else []

    def _around_response(self, request: str, response: str) -> tuple[str, str]:
        """An exchange up to the end of the response's words, and what the template writes after them."""
        chat = [{"role": "user", "content": request}, {"role": "assistant", "content": response}]
        prompt, text = prompt_and_response(self._tokenizer, chat, reasoning_off(self._tokenizer))
        before, found, closing = text.rpartition(response)
        return prompt + before + found + closing.removesuffix(closing.lstrip()).strip(" "), closing.lstrip()

    def _render(self, situation: Situation, request: str) -> str:
        return generation_prompt(self._tokenizer, _messages(situation, request), situation.options, reasoning=True)

    def _sample(
        self,
        prompts: Sequence[Tokens],
        keys: Sequence[object],
        most: int,
        stops: Tokens,
        least: int = 0,
        greedy: bool = False,
    ) -> list[ReplayRow]:
        seeds, device = list(map(self._seed, keys)), self._answerer.device
        with self._answerer.running():
            return sample(
                self._host.model, prompts, seeds, most, stops, device=device, min_new_tokens=least, greedy=greedy
            )

    def _seed(self, key: object) -> int:
        return derive_seed(self._host.distillation.seed, "retain", key)


def _messages(situation: Situation, request: str) -> list[dict[str, object]]:
    return [*situation.messages, *[{"role": "user", "content": request}] * (situation.opening is not None)]
