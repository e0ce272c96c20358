"""Reading requests and their responses back out of a training row's tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from .chat_format import ChatFormat
from .chat_template import MARK, generation_prompt
from .reasoning import after_reasoning
from .rows import shared_length
from .tokenization import Tokens


class Exchange(NamedTuple):
    prompt: Tokens  # all that the model reads before the response
    request: str  # the user's last message in it
    response: str  # after any reasoning
    end: int  # where the next response begins, or the row ends


class ExchangeReader:
    """In a chat the template shows where a response begins, and in plain text the labels do."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        self._before, self._after = _around_a_request(tokenizer) if self._format.has_template else ("", "")
        self._endings = list(filter(None, (self._before, *tokenizer.all_special_tokens)))

    def read(self, tokens: Tokens, taught: Sequence[bool]) -> Iterator[Exchange]:
        """Those whose response is `taught`."""
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        starts = self._format.response_starts(tokens, after_reasoning=False)
        starts = starts or [at for at in range(2, len(tokens)) if taught[at] and not taught[at - 1]]
        for earlier, (start, end) in zip([0, *starts], pairwise([*starts, len(tokens)]), strict=False):
            request, response = decode(tokens[earlier:start]), after_reasoning(decode(tokens[start:end])) or ""
            request = request.rpartition(self._before)[2] if self._before else request
            request = request.partition(self._after)[0] if self._after else request
            for ending in self._endings:
                response = response.partition(ending)[0]
            if response.strip() and any(taught[start:end]):
                request = request.removeprefix(self._tokenizer.bos_token or "")
                yield Exchange(tokens[:start], request.strip(), response.strip(), end)


def _around_a_request(tokenizer: Any) -> tuple[str, str]:
    first, later = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}] * n for n in (0, 1))
    texts = [generation_prompt(tokenizer, [*each, {"role": "user", "content": MARK}]) for each in (first, later)]
    (one, _, after), (other, _, _) = (text.partition(MARK) for text in texts)
    return one[len(one) - shared_length(one[::-1], other[::-1]) :].strip(), next(iter(after.split()), "")
