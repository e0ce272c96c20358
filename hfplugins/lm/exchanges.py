"""Reading a request and its response back out of a training row, though it be tokenised or packed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..errors import UsageError
from .chat_format import ChatFormat
from .chat_template import MARK, generation_prompt
from .reasoning import after_reasoning
from .rows import content_text, prompt_ids, shared_length, split_prompt, standard_row, template_options
from .tokenization import Tokens, prompt_tokens

_MOST_EXCHANGES = 8  # of one chat


class Exchange(NamedTuple):
    prompt: Tokens  # all that the model reads before the response
    request: str  # the user's last message in it
    response: str  # after any reasoning


class ExchangeReader:
    """For a tokenizer with a chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        first, later = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}] * n for n in (0, 1))
        texts = [generation_prompt(tokenizer, [*each, {"role": "user", "content": MARK}]) for each in (first, later)]
        (one, _, after), (other, _, _) = (text.partition(MARK) for text in texts)
        self._before = one[len(one) - shared_length(one[::-1], other[::-1]) :].strip()
        self._after = next(iter(after.split()), "")

    def read(self, row: Any) -> Iterator[Exchange]:
        """The exchanges of each chat in the row. Of preferences the preferred response counts."""
        if not isinstance(row, Mapping):
            return
        if row.get("prompt_ids") is not None:
            prompt, response = _tokens(row["prompt_ids"]), row.get("chosen_ids")
            if response is None and row.get("label"):  # as under KTO
                response = row.get("completion_ids")
            if response is not None:
                yield from self._of_tokens(prompt + _tokens(response), len(prompt), len(prompt))
        elif row.get("input_ids") is not None:
            tokens, labels = _tokens(row["input_ids"]), _tokens(row.get("labels"))
            for start, end in pairwise(accumulate(_tokens(row.get("seq_lengths")) or [len(tokens)], initial=0)):
                segment = {"input_ids": tokens[start:end], "labels": labels[start:end]}
                yield from self._of_tokens(tokens[start:end], len(prompt_ids(segment)))
        else:
            with suppress(UsageError):  # the trainer will say what is wrong with it
                yield from self._of_text(standard_row(row))

    def _of_tokens(self, tokens: Tokens, labelled_from: int, earliest: int = 1) -> Iterator[Exchange]:
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        starts = [each for each in self._format.response_starts(tokens, after_reasoning=False) if each >= earliest]
        for start in starts[:_MOST_EXCHANGES] or [labelled_from]:
            request, response = decode(tokens[:start]), after_reasoning(decode(tokens[start:])) or ""
            request = request.rpartition(self._before)[2] if self._before else request
            request = request.partition(self._after)[0] if self._after else request
            for ending in filter(None, (self._before, *self._tokenizer.all_special_tokens)):
                response = response.partition(ending)[0]
            if start and response.strip():
                yield Exchange(tokens[:start], request.strip(), response.strip())

    def _of_text(self, row: dict[str, Any]) -> Iterator[Exchange]:
        prompt: Any
        prompt, response = split_prompt(row)
        if isinstance(prompt, list) and prompt and isinstance(response, list) and response:
            tokens = prompt_tokens(self._tokenizer, prompt, template_options(row))
            yield Exchange(tokens, content_text(prompt[-1]), after_reasoning(content_text(response[0])) or "")
        elif isinstance(prompt, str) and isinstance(response, str):
            yield Exchange(prompt_tokens(self._tokenizer, prompt), prompt, response)


def _tokens(value: Any) -> Tokens:
    """None at all for a column that holds anything else."""
    values = value.tolist() if hasattr(value, "tolist") else value
    return values if isinstance(values, list) and all(isinstance(each, int) for each in values) else []
