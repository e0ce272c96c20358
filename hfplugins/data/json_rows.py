"""The rows of a JSON or JSONL file, a piece of the file at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ..errors import UsageError
from .text import CHUNK

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_LONGEST_TOKEN = 16  # but for a string


def json_rows(path: Path, file: TextIO) -> Iterator[tuple[int, Any]]:
    """One array of rows, or rows one after another, each with its line. Both turn up under either suffix."""
    cursor = _Cursor(path, file)
    in_array = cursor.take("[")
    while cursor.peek() and not (in_array and cursor.peek() == "]"):
        yield cursor.line, cursor.value()
        if in_array:
            cursor.take(",")
    if in_array and not cursor.take("]"):
        raise cursor.error("the array is not closed, so the file may be cut short")
    if cursor.peek():
        raise cursor.error("more follows the array. Write one array of rows, or one object a line")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"`{next(key for key in keys if keys.count(key) > 1)}` appears twice in one object")
    return result


class _Cursor:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path, self._file = path, file
        self._decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
        self._text, self._position, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._position += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                if _SURROGATE_ESCAPE.search(self._text, self._position, end):
                    json.dumps(value, ensure_ascii=False).encode()
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if is_cut and self._read_more():
                    continue
                line = self.line + self._text.count("\n", self._position, error.pos)
                found = repr(self._text[error.pos : error.pos + 20]) if self._text[error.pos :] else "the file's end"
                raise self.error(f"invalid JSON ({error.msg.removesuffix(' at')} on line {line}, at {found})") from None
            except UnicodeEncodeError:
                raise self.error("a string holds half of a surrogate pair, as left by cutting an emoji") from None
            except RecursionError:
                raise self.error("the row is nested too deeply") from None
            except ValueError as error:
                raise self.error(str(error)) from None
            self._move(end)
            return value

    def error(self, cause: str) -> UsageError:
        return UsageError(f"{self._path}, line {self.line}: {cause}.")

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least as much as is left, so that a long row is not parsed once for each piece."""
        if more := self._file.read(max(CHUNK, len(self._text) - self._position)):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
