"""The answers that a served target has given, kept apart for each of its configurations."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..distributed import ranks
from ..errors import UsageError
from .target_settings import Settings, digest, name_of, version_1_name

FORMAT_VERSION = 2
FOLDER = "target_answers"

Line = dict[str, Any]


class AnswerCache:
    """Each rank appends to a file of its own, and at the start reads those of all. A blank is never kept or found."""

    def __init__(self, function: Any, output_dir: str | None) -> None:
        self.file = None if output_dir is None else Path(output_dir, FOLDER, f"rank{ranks.index()}.jsonl")
        self.has_others = False  # whether another configuration has answered too
        self._function, self._settings = function, Settings(function)
        paths = sorted(self.file.parent.glob("rank*.jsonl")) if self.file else []
        self._lines = [line for path in paths for line in _read(path)]
        self._known: dict[str, str] = {}
        self._before: dict[str, str] | None = None  # the settings before a request's first call
        self._configuration = ""
        self._select()

    def get(self, text: str) -> str | None:
        return self._known.get(digest(text))

    @contextmanager
    def request(self) -> Iterator[None]:
        """Calls of the function belong in here. The user may have changed its settings since the last ones."""
        self._select()
        self._before = before = self._settings.values()
        try:
            yield
        finally:
            self._settle(before)

    def keep(self, answers: dict[str, str | None]) -> None:
        if self._before is not None:
            self._settle(self._before)
        if found := _real({digest(text): answer for text, answer in answers.items()}):
            self._known |= found
            self._append(found)

    def _settle(self, before: dict[str, str]) -> None:
        self._settings.note_state(before)
        self._before, self._configuration = None, self._settings.fingerprint()

    def _select(self) -> None:
        if (configuration := self._settings.fingerprint()) == self._configuration:
            return
        self._configuration, fingerprint = configuration, cache(self._settings.fingerprint)
        current = [line for line in self._lines if line["format_version"] > 1]
        own = [line for line in current if line["configuration"] == fingerprint(tuple(line["state"]))]
        # Version 1 knew little more than a name. Its answers go to the first configuration that comes with that name.
        name = version_1_name(self._function)
        named = [line for line in self._lines if line["format_version"] == 1 and line["target"] == name]
        heir = next((line for line in current if line["target"] == name_of(self._function)), None)
        used = own + (named if heir is None or heir in own else [])
        self._known = {key: answer for line in used for key, answer in line["answers"].items()}
        self.has_others = len(used) < len(self._lines)
        if named and heir is None:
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


def _real(answers: dict[str, Any]) -> dict[str, str]:
    return {key: answer for key, answer in answers.items() if isinstance(answer, str) and answer.strip()}


def _read(path: Path) -> Iterator[Line]:
    for text in path.read_bytes().splitlines():
        version = 0
        with suppress(ValueError, KeyError, TypeError):
            saved = json.loads(text)
            version = int(saved["format_version"])
            keys = ("target", "configuration", "state") if version > 1 else ("target",)
            yield {key: saved[key] for key in keys} | {
                "format_version": version,
                "answers": _real(dict(saved["answers"])),
            }
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version}. Upgrade hfplugins to read it.")
