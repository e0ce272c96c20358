"""A target that is a function from texts to texts. Its calls may cost money, and may fail."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_not_result, stop_after_attempt, wait_exponential

from ..distributed import ranks
from ..errors import UsageError
from ..lm.batching import batched
from ..lm.reasoning import after_reasoning
from .answer_cache import AnswerCache
from .config import StablePromptConfig
from .fingerprint import digest
from .metrics import check_distinct
from .target import Outcomes, Target
from .task import Example

_WAITS = wait_exponential(multiplier=4, max=60)  # the default five add up to two minutes, past any limit per minute
_OUTAGE = 8  # failures in a row, after which nothing more is sent before a wait


class ServedTarget(Target):
    """A target behind a function. An exception, None or a blank says nothing about the prompt, and is tried again."""

    def __init__(self, function: Callable[[list[str]], Any], config: StablePromptConfig, batch_size: int = 1) -> None:
        super().__init__(config)
        self._function, self._batch_size = function, config.target_batch_size or batch_size
        self._cache = AnswerCache(function, config.output_dir)
        self._rejected: set[str] = set()  # inputs that outlasted the waits, and are not waited for again
        self._answered: str | None = None  # a text that the target takes
        self._failure = ""
        self._cause: Exception | None = None

    def changed(self) -> bool:
        return self._cache.has_other_configurations

    def check_example(self, example: Example) -> None:
        check_distinct(example.options, "its options")

    def outcomes(self, texts: Sequence[str], examples: Sequence[Example], *, in_race: bool) -> Outcomes:
        replies = self.answers(texts, [example.input for example in examples], in_race=in_race)
        return list(map(self.grade, [(reply and after_reasoning(reply)) or None for reply in replies], examples))

    def answers(self, texts: Sequence[str], inputs: Sequence[str], *, in_race: bool = False) -> list[str | None]:
        """The answer to each text, or None for a few that keep failing. `inputs` are those of the texts' rows."""
        input_of = dict(zip(texts, inputs, strict=True))
        with self._cache.request():
            new = self._unanswered(list(input_of))
            went_down = self._ask_with_retries(new, input_of)
        failed = self._unanswered(new)
        self._answered = next((text for text in texts if self._cache.get(text)), self._answered)
        if went_down or (2 * len(failed) > len(input_of) and not (in_race and self._is_up())):
            raise UsageError(
                f"The target keeps failing, last with {self._failure}, on {len(failed)} texts such as "
                f"{failed[0]!r:.200}. Its answers so far are kept{'' if self._cache.file else ' in this trainer'}, so "
                "go on when it is back."
            ) from self._cause
        self._rejected |= {input_of[text] for text in failed}
        self._rejected -= {input_of[text] for text in set(new) - set(failed)}
        if failed:
            ranks.report(
                f"{len(failed)} texts such as {failed[0]!r:.200} failed with {self._failure}, and are not scored."
            )
        return list(map(self._cache.get, texts))

    def _is_up(self) -> bool:
        """Whether a text that was answered before is answered now."""
        if self._answered is not None:
            with self._cache.request(), suppress(Exception):
                return bool(self._function([self._answered])[0].strip())
        return False

    def _ask_with_retries(self, texts: list[str], input_of: dict[str, str]) -> bool:
        """Send the texts, and tell whether the target went down: it answered, and then failed many new texts."""
        # In no order of prompt or row, many failures in a row mean an outage, and not a text that is refused.
        queue = deque(batched(sorted(texts, key=digest), self._batch_size))
        failed: list[str] = []
        untried, went_down = set(texts), False

        def ask_until_one_answer() -> bool:
            nonlocal went_down
            for _ in range(min(len(queue), _OUTAGE)):
                left = self._ask(batch := queue.popleft())
                untried.difference_update(batch)
                failed.extend(text for text in left if input_of[text] not in self._rejected)
                if len(left) < len(batch):
                    went_down = len(untried) >= _OUTAGE  # unless another answer follows
                    return True
            return not (queue or failed)

        def before_sleep(retry: RetryCallState) -> None:
            ranks.report(f"The target failed with {self._failure}. The next try is in {retry.upcoming_sleep:.0f} s.")
            queue.extend([text] for text in failed)  # one by one, as a call that raises loses all of its answers
            failed.clear()

        retrying = Retrying(
            retry=retry_if_not_result(bool),
            wait=_WAITS,
            stop=stop_after_attempt(1 + self.config.target_retries),
            before_sleep=before_sleep,
            retry_error_callback=lambda _: False,
        )
        while (queue or failed) and retrying(ask_until_one_answer):
            pass  # each answer starts the waits afresh, as a long request may meet a limit per minute many times
        return went_down

    def _ask(self, texts: Sequence[str]) -> list[str]:
        """Call the function once, keep its answers, and return the texts that got none."""
        try:
            answers = self._function(list(texts))
        except Exception as error:
            self._failure, self._cause = f"{type(error).__name__}: {error}", error
            return list(texts)
        if not isinstance(answers, list | tuple) or len(answers) != len(texts):
            raise UsageError(f"The target must return a list of {len(texts)} texts; got {answers!r:.80}.")
        if wrong := [answer for answer in answers if not isinstance(answer, str | None)]:
            raise UsageError(f"The target must answer with text, or None where it failed; got {wrong[0]!r:.80}.")
        self._cache.add(dict(zip(texts, answers, strict=True)))
        if left := self._unanswered(texts):
            self._failure, self._cause = "a blank answer or None", None
        return left

    def _unanswered(self, texts: Sequence[str]) -> list[str]:
        return [text for text in texts if self._cache.get(text) is None]
