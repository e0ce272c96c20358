"""Reading a request and its response back out of a training row, though it be tokenised or packed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch

from ..errors import UsageError
from .chat_format import ChatFormat
from .chat_template import generation_prompt
from .reasoning import after_reasoning
from .rows import content_text, prompt_ids, shared_length, split_prompt, standard_row, template_options
from .tokenization import Tokens, prompt_tokens

_MARK = "PlaceholderZq"
_TOKEN_COLUMNS = ("input_ids", "labels", "completion_mask", "seq_lengths", "prompt_ids", "chosen_ids", "completion_ids")


class Exchange(NamedTuple):
    prompt: Tokens  # all that the model reads before the response
    request: str  # the user's last message in it
    response: str  # after any reasoning


class ExchangeReader:
    """For a tokenizer with a chat template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        first, later = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}] * n for n in (0, 1))
        texts = [generation_prompt(tokenizer, [*each, {"role": "user", "content": _MARK}]) for each in (first, later)]
        (one, _, after), (other, _, _) = (text.partition(_MARK) for text in texts)
        self._before = one[len(one) - shared_length(one[::-1], other[::-1]) :].strip()
        self._after = next(iter(after.split()), "")

    def read(self, row: Any) -> Iterator[Exchange]:
        """The last exchange of each chat in the row. Of preferences the preferred response counts."""
        if not isinstance(row, Mapping) or row.get("label") is False:
            return
        lists = {
            key: torch.as_tensor(row[key]).flatten().tolist() for key in _TOKEN_COLUMNS if row.get(key) is not None
        }
        if "prompt_ids" in lists:
            response = lists.get("chosen_ids") or lists.get("completion_ids", [])
            yield from self._of_tokens({"input_ids": lists["prompt_ids"] + response}, len(lists["prompt_ids"]))
        elif "input_ids" in lists:
            ends = accumulate(lists.pop("seq_lengths", [len(lists["input_ids"])]), initial=0)
            for start, end in pairwise(ends):
                segment = {key: values[start:end] for key, values in lists.items()}
                yield from self._of_tokens(segment, len(prompt_ids(segment)))
        else:
            with suppress(UsageError):  # the trainer will say what is wrong with it
                yield from self._of_text(standard_row(row))

    def _of_tokens(self, row: dict[str, Tokens], labelled_from: int) -> Iterator[Exchange]:
        tokens = row["input_ids"]
        start = max(self._format.response_starts(tokens, after_reasoning=False), default=labelled_from)
        prompt = self._tokenizer.decode(tokens[:start], clean_up_tokenization_spaces=False)
        request = prompt.rpartition(self._before)[2] if self._before else prompt
        request = request.partition(self._after)[0] if self._after else request
        rest = self._tokenizer.decode(tokens[start:], clean_up_tokenization_spaces=False)
        response = after_reasoning(rest) or ""
        for special in self._tokenizer.all_special_tokens:
            response = response.partition(special)[0]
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
