"""A target that is a function from texts to texts. Its calls may cost money, and may fail."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ..distributed import ranks
from ..errors import UsageError
from .answer_cache import AnswerCache
from .config import StablePromptConfig
from .target_settings import digest

_FIRST_WAIT, _LONGEST_WAIT = 4.0, 60.0  # seconds. The default five waits add up to two minutes.
_FAILURES_IN_A_ROW = 8  # of calls, after which no more are sent before a wait


class ServedTarget:
    """An exception, None or a blank is a failure. It says nothing about the prompt, and is tried again."""

    def __init__(self, function: Callable[[list[str]], Any], config: StablePromptConfig) -> None:
        self.cache = AnswerCache(function, config.output_dir)
        self._function = function
        self._retries = config.target_retries
        self._batch_size = config.target_batch_size or 1  # a call that raises loses the answers to all of its texts
        self._rejected: set[str] = set()  # inputs that outlasted the waits, and are not waited for again
        self._failure = ""
        self._cause: Exception | None = None

    def answers(self, texts: Sequence[str], inputs: Sequence[str] | None = None) -> list[str | None]:
        """None for a text that the target fails on while it answers most others. `inputs` are the texts' rows."""
        input_of = dict(zip(texts, inputs or texts, strict=True))
        with self.cache.request():
            new = self._unanswered(list(input_of))
            went_down = self._ask_until_answered(new, input_of)
        failed = self._unanswered(new)
        if went_down or 2 * len(failed) > len(input_of):
            raise UsageError(
                f"The target keeps failing, last with {self._failure}, on {len(failed)} texts such as "
                f"{failed[0]!r:.200}. Its answers so far are kept{'' if self.cache.file else ' in this trainer'}, so "
                "go on when it is back."
            ) from self._cause
        self._rejected |= {input_of[text] for text in failed}
        self._rejected -= {input_of[text] for text in set(new) - set(failed)}
        if failed:
            ranks.report(
                f"{len(failed)} texts such as {failed[0]!r:.200} failed with {self._failure}, and are not scored."
            )
        return list(map(self.cache.get, texts))

    def _ask_until_answered(self, texts: list[str], input_of: dict[str, str]) -> bool:
        """Whether the target answered at first, and then none of many texts that were new to it."""
        # In no order of prompt or row, many failures in a row mean an outage, and not a text that is refused.
        untried = deque(ranks.groups(sorted(texts, key=digest), self._batch_size))
        again: deque[Sequence[str]] = deque()
        waits, new_failures, answered = 0, 0, False
        while untried or again:
            failed: list[str] = []
            failures = 0
            while (untried or again) and failures < _FAILURES_IN_A_ROW:
                is_new, batch = bool(untried), (untried or again).popleft()
                self._ask(batch)
                failed += (left := self._unanswered(batch))
                if len(left) < len(batch):  # a long request may meet a limit per minute many times
                    waits, failures, new_failures, answered = 0, 0, 0, True
                else:
                    failures, new_failures = failures + 1, new_failures + is_new * len(batch)
            again += [[text] for text in failed if input_of[text] not in self._rejected]
            if not (untried or again) or waits == self._retries:
                break
            wait = min(_FIRST_WAIT * 2**waits, _LONGEST_WAIT)
            ranks.report(f"The target failed with {self._failure}. The next try is in {wait:.0f} s.")
            time.sleep(wait)
            waits += 1
        return answered and new_failures >= _FAILURES_IN_A_ROW

    def _ask(self, texts: Sequence[str]) -> None:
        try:
            answers = self._function(list(texts))
        except Exception as error:
            self._failure, self._cause = f"{type(error).__name__}: {error}", error
            return
        if not isinstance(answers, list | tuple) or len(answers) != len(texts):
            raise UsageError(f"The target must return a list of {len(texts)} texts; got {answers!r:.80}.")
        if wrong := [answer for answer in answers if not isinstance(answer, str | None)]:
            raise UsageError(f"The target must answer with text, or None where it failed; got {wrong[0]!r:.80}.")
        self.cache.keep(dict(zip(texts, answers, strict=True)))
        if self._unanswered(texts):
            self._failure, self._cause = "a blank answer or None", None

    def _unanswered(self, texts: Sequence[str]) -> list[str]:
        return [text for text in texts if self.cache.get(text) is None]
