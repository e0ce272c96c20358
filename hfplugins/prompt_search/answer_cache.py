"""The answers that a served target has given, kept apart for each of its configurations."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..distributed import ranks
from ..errors import check_format_version
from ..lm.reasoning import MARKERS
from .fingerprint import NOT_A_SETTING, Settings, digest, name_of

FORMAT_VERSION = 2

Line = dict[str, Any]


class AnswerCache:
    """Answers by the digest of their text. Each rank appends to its own file, and at the start reads those of all."""

    def __init__(self, function: Any, output_dir: str | None) -> None:
        self.file = None if output_dir is None else Path(output_dir, "target_answers", f"rank{ranks.rank()}.jsonl")
        self.has_other_configurations = False
        self._function, self._settings = function, Settings(function)
        paths = sorted(self.file.parent.glob("rank*.jsonl")) if self.file else []
        self._lines = [line for path in paths for line in _read(path)]
        self._answers: dict[str, str] = {}
        self._before: dict[str, str] | None = None  # the settings, until a request's first call has returned
        self._configuration = ""
        self._select_configuration()

    def get(self, text: str) -> str | None:
        return self._answers.get(digest(text))

    def add(self, answers: dict[str, str | None]) -> None:
        """Keep the answers to these texts, but no blank."""
        if self._before is not None:
            self._exclude_state(self._before)
        if found := _without_blanks({digest(text): answer for text, answer in answers.items()}):
            self._answers |= found
            self._append(found)

    @contextmanager
    def request(self) -> Iterator[None]:
        """Enclose calls of the function. What changes between requests is a setting, and inside one is its state."""
        self._select_configuration()
        self._before = before = self._settings.values()
        try:
            yield
        finally:
            self._exclude_state(before)

    def _exclude_state(self, before: dict[str, str]) -> None:
        self._settings.exclude_changes_since(before)
        self._before, self._configuration = None, self._settings.fingerprint()

    def _select_configuration(self) -> None:
        if (configuration := self._settings.fingerprint()) == self._configuration:
            return
        self._configuration, fingerprint = configuration, cache(self._settings.fingerprint)
        current = [line for line in self._lines if line["format_version"] > 1]
        own = [line for line in current if line["configuration"] == fingerprint(tuple(line["state"]))]
        # Version 1 knew little more than a name. Its answers go to the first configuration that comes with that name.
        name = _version_1_name(self._function)
        old = [line for line in self._lines if line["format_version"] == 1 and line["target"] == name]
        first = next((line for line in current if line["target"] == name_of(self._function)), None)
        used = own + (old if first is None or first in own else [])
        self._answers = {key: answer for line in used for key, answer in line["answers"].items()}
        self.has_other_configurations = len(used) < len(self._lines)
        if old and first is None:
            self._append({})
        if self._lines and not used:
            ranks.report("The kept answers are those of another target, or of other settings, and are not used.")

    def _append(self, answers: dict[str, str]) -> None:
        line: Line = {"format_version": FORMAT_VERSION, "target": name_of(self._function)}
        line |= {"configuration": self._configuration, "state": sorted(self._settings.state), "answers": answers}
        self._lines.append(line)
        if self.file is not None:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a", encoding="utf-8") as file:
                file.write(f"\n{json.dumps(line)}")  # a line that a crash cut short does not spoil the next


def _without_blanks(answers: dict[str, Any]) -> dict[str, str]:
    """A blank may follow reasoning. Reasoning that never ended is kept, as asking again would cost as much."""
    return {key: text for key, text in answers.items() if isinstance(text, str) and not _is_blank(text)}


def _is_blank(text: str) -> bool:
    return not text.strip() or text.rstrip().endswith(tuple(MARKERS.values()))


def _read(path: Path) -> Iterator[Line]:
    """A damaged line is skipped, so its texts are asked again."""
    for text in path.read_bytes().splitlines():
        version = 0
        with suppress(ValueError, KeyError, TypeError):
            saved = json.loads(text)
            version = int(saved["format_version"])
            line = {key: saved[key] for key in (("target", "configuration", "state") if version > 1 else ("target",))}
            yield line | {"format_version": version, "answers": _without_blanks(dict(saved["answers"]))}
        check_format_version(path, version, FORMAT_VERSION)


def _version_1_name(function: Any) -> str | None:
    """What format version 1 called the target. None if that name left out an argument which may choose answers."""
    if not isinstance(function, partial):
        return name_of(function)
    given = [*enumerate(function.args), *sorted(function.keywords.items())]
    left_out = re.compile(r"key|secret|password|token$|timeout", re.IGNORECASE)
    named = [(k, v) for k, v in given if isinstance(v, str | int | float) and not left_out.search(str(k))]
    others = [v for k, v in given if k not in dict(named) and not NOT_A_SETTING.fullmatch(str(k))]
    if any(isinstance(value, str | int | float | dict | list | tuple) for value in others):
        return None
    inner = _version_1_name(function.func)
    return inner and f"{inner} with arguments {digest(repr(named))[:8]}"
