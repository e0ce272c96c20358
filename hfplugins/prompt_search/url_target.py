"""A target behind an OpenAI-compatible URL, as the function of texts that a `ServedTarget` calls."""

import os
from concurrent.futures import ThreadPoolExecutor

from ..lm.served import ServedModel

KEY_VARIABLE = "HFPLUGINS_TARGET_API_KEY"
CONCURRENT_REQUESTS = 8  # the default `target_batch_size`

# A `ServedTarget` takes None or a blank for a failure, and asks again. These two are the server's own answers.
_STILL_REASONING, _BLANK = "<think>", "\N{EMPTY SET}"


class ChatApi:
    """Sends each text as a user's message, all at once. Kept answers are told apart by its public attributes."""

    def __init__(self, url: str, max_tokens: int) -> None:
        self._server = ServedModel(url, os.environ.get(KEY_VARIABLE), KEY_VARIABLE)
        self.name, self.max_tokens = self._server.name, max_tokens

    def __call__(self, texts: list[str]) -> list[str | None]:
        with ThreadPoolExecutor(len(texts)) as pool:
            requests = [pool.submit(self._answer, text) for text in texts]
        if all(each.exception() for each in requests):
            requests[0].result()  # raises, so that the user reads the cause
        return [None if each.exception() else each.result() for each in requests]

    def _answer(self, text: str) -> str:
        answer = self._server.complete([{"role": "user", "content": text}], None, self.max_tokens, tries=1).text
        return _STILL_REASONING if answer is None else answer.strip() or _BLANK
