"""Opening a user's text file, with errors that name the file and the line."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import TextIO

from ..errors import UsageError
from ..messages import explained, printable

_NAME_IT = "Save the file as UTF-8, or name its encoding, as in `dataset_encoding: cp1252`"


class BadRow(Exception):
    """The line and the cause of a mistake in a file that `open_text` has open, which adds the file's name."""


@contextmanager
def open_text(path: Path, encoding: str | None = None, *, advice: str = _NAME_IT) -> Iterator[TextIO]:
    """The file as UTF-8, -16 or -32. `encoding` is for a file that has no byte-order mark."""
    with explained("Invalid `dataset_encoding`", LookupError):
        "".encode(encoding or "utf-8")
    try:
        with path.open("rb") as binary, explained(f"{path} is not {encoding}", UnicodeError):
            unicode = json.detect_encoding(binary.peek(4)[:4])
            encoding = encoding if encoding and unicode == "utf-8" else unicode
            try:
                with io.TextIOWrapper(binary, encoding) as file:
                    yield file
            except UnicodeDecodeError as error:
                cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding}. {advice}"
                raise BadRow(_first_bad_line(path, encoding), cause) from error
    except BadRow as error:
        raise UsageError(printable("{}, line {}: {}.".format(path, *error.args))) from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _first_bad_line(path: Path, encoding: str) -> int:
    """Python's error counts bytes within one buffer. The line is the first on which two lenient readings differ."""
    with path.open(encoding=encoding, errors="replace") as one, path.open(encoding=encoding, errors="ignore") as two:
        return next((line for line, (a, b) in enumerate(zip_longest(one, two), 1) if a != b), 1)


def read_text(path: Path, most_characters: int = -1) -> str:
    """A file of settings, which is always Unicode."""
    with open_text(path, advice="Save the file as UTF-8") as file:
        return file.read(most_characters)


def text_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    for line, text in enumerate(file, 1):
        refuse_nul(line, text)
        if text.strip():
            yield line, text.removesuffix("\n")


def refuse_nul(line: int, text: str) -> None:
    if "\0" in text:
        raise BadRow(line, "a NUL byte, so the file is damaged or is not text")
