"""Reading requests and their responses back out of a training row's tokens."""

import re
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
    """In a chat the template shows where a response begins, and in plain text the labels do.

    Args:
        system_prompts: To take off a request, since some templates write them into the user's turn.
    """

    def __init__(self, tokenizer: Any, system_prompts: Sequence[str] = ()) -> None:
        self._tokenizer, self._format = tokenizer, ChatFormat(tokenizer)
        self._system_prompts = sorted(map(str.strip, system_prompts), key=len, reverse=True)
        self._before, self._after = _around_a_request(tokenizer) if self._format.has_template else ("", "")
        self._endings = list(filter(None, (self._before, *tokenizer.all_special_tokens)))

    def read(self, tokens: Tokens, taught: Sequence[bool]) -> Iterator[Exchange]:
        """Those whose response is `taught`."""
        decode = partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        starts = self._format.response_starts(tokens, after_reasoning=False)
        starts = starts or [at for at in range(2, len(tokens)) if taught[at] and not taught[at - 1]]
        for earlier, (start, end) in zip([0, *starts], pairwise([*starts, len(tokens)]), strict=False):
            response = after_reasoning(decode(tokens[start:end])) or ""
            for ending in self._endings:
                response = response.partition(ending)[0]
            if response.strip() and any(taught[start:end]):
                yield Exchange(tokens[:start], self._request(decode(tokens[earlier:start])), response.strip(), end)

    def _request(self, text: str) -> str:
        text = text.rpartition(self._before)[2] if self._before else text
        text = text.partition(self._after)[0] if self._after else text
        text = text.removeprefix(self._tokenizer.bos_token or "").strip()
        system = next(filter(text.startswith, self._system_prompts), "")
        return text.removeprefix(system).strip() or text


def _around_a_request(tokenizer: Any) -> tuple[str, str]:
    first, later = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}] * n for n in (0, 1))
    asked = {"role": "user", "content": MARK}
    texts = [generation_prompt(tokenizer, [*each, asked], reasoning=True) for each in (first, later)]
    (one, _, after), (other, _, _) = (text.partition(MARK) for text in texts)
    before = one[len(one) - shared_length(one[::-1], other[::-1]) :].strip()
    # What the two share may begin inside a marker, and what follows may run on past the start of the response.
    return re.sub(r"^[^<]*>\s*(?=\S)", "", before), next(iter(re.findall(r"[<\[][^\s>\]]*[>\]]|\S+", after)), "")
