"""A target that is a function from texts to texts. Its calls may cost money, and may fail."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..core import ranks
from ..core.errors import UsageError
from .config import StablePromptConfig

FORMAT_VERSION = 1
_FOLDER = "target_answers"
_FIRST_WAIT, _LONGEST_WAIT = 1.0, 60.0  # seconds
_NOT_ANSWERS = re.compile(r"key|secret|password|token$|timeout", re.IGNORECASE)  # arguments that may change on resume


class ServedTarget:
    """No text is paid for twice by a process, nor after a restart by any."""

    def __init__(self, function: Callable[[list[str]], Any], config: StablePromptConfig) -> None:
        self._function = function
        self._config = config
        self._name = _identity(function)
        self._known: dict[str, str] = {}
        self._file = None
        if config.output_dir is not None:
            self._file = Path(config.output_dir, _FOLDER, f"rank{ranks.index()}.jsonl")
            for path in sorted(self._file.parent.glob("rank*.jsonl")):
                self._read(path)

    def answers(self, texts: Sequence[str]) -> list[str]:
        new = [text for text in dict.fromkeys(texts) if _key(text) not in self._known]
        for batch in ranks.groups(new, self._config.target_batch_size):
            self._ask(batch)
        return [self._known[_key(text)] for text in texts]

    def _ask(self, texts: Sequence[str]) -> None:
        """An exception, or None in place of an answer, is a failure. It says nothing about the prompt."""
        cause: Exception | None = None
        last = ""
        for attempt in range(1 + self._config.target_retries):
            if attempt:
                wait = min(_FIRST_WAIT * 2 ** (attempt - 1), _LONGEST_WAIT)
                ranks.report(f"The target failed with {last}. The next try is in {wait:.0f} s.")
                time.sleep(wait)
            try:
                answers, cause, last = self._function(list(texts)), None, "no answer"
            except Exception as error:
                cause, last = error, f"{type(error).__name__}: {error}"
                continue
            if not isinstance(answers, list | tuple) or len(answers) != len(texts):
                raise UsageError(f"The target must return a list of {len(texts)} texts; got {answers!r:.80}.")
            if wrong := [answer for answer in answers if not isinstance(answer, str | None)]:
                raise UsageError(f"The target must answer with text, or None where it failed; got {wrong[0]!r:.80}.")
            self._keep({_key(text): a for text, a in zip(texts, answers, strict=True) if a is not None})
            if not (texts := [text for text in texts if _key(text) not in self._known]):
                return
        raise UsageError(
            f"The target failed {attempt + 1} times in a row, last with {last}, on {len(texts)} texts such as "
            f"{texts[0]!r:.200}. Its answers so far are kept{'' if self._file else ' in this trainer'}, so go on when "
            'it is back. If it will never answer a text, let it return "", which counts as wrong.'
        ) from cause

    def _keep(self, answers: dict[str, str]) -> None:
        self._known |= answers
        if self._file is not None and answers:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            line = json.dumps({"format_version": FORMAT_VERSION, "target": self._name, "answers": answers})
            with self._file.open("a", encoding="utf-8") as file:
                file.write(f"\n{line}")  # a line that a crash cut short does not spoil the next

    def _read(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            entry = None
            with suppress(ValueError, KeyError, TypeError):
                saved = json.loads(line)
                entry = int(saved["format_version"]), saved["target"], dict(saved["answers"])
            if entry is None:
                continue
            version, name, answers = entry
            if version > FORMAT_VERSION:
                raise UsageError(f"{path} has format version {version}. Upgrade hfplugins to read it.")
            if name != self._name:
                raise UsageError(
                    f"{path} holds the answers of `{name}`, not `{self._name}`. Choose another `output_dir`."
                )
            self._known |= answers


def _identity(function: Any) -> str:
    """Its name, and of a `partial` a hash of the plain arguments, as those may choose the model."""
    if isinstance(function, partial):
        given = [*enumerate(function.args), *sorted(function.keywords.items())]
        plain = [(k, v) for k, v in given if isinstance(v, str | int | float) and not _NOT_ANSWERS.search(str(k))]
        return f"{_identity(function.func)} with arguments {_key(repr(plain))[:8]}"
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
