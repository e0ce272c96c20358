"""Reading a text file as any editor or system saved it."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import UsageError
from ..messages import notify

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_WESTERN = "Windows-1252"
# In text that was read as UTF-8 with the bad bytes escaped: a good character beyond ASCII, a byte that Windows-1252
# lacks, or a whole word of bad bytes, as another script's code page gives.
_NOT_WESTERN = re.compile(
    "[^\0-\x7f\udc80-\udcff]|[\0\udc81\udc8d\udc8f\udc90\udc9d]|[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}"
)
CHUNK = 2**20


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """The file's text with `\\n` line ends."""
    with readable(path), path.open("rb") as file:
        data = file.read(-1 if most_bytes is None else most_bytes + 1)
    if most_bytes is not None and len(data) > most_bytes:
        raise UsageError(f"{path} is larger than {most_bytes // 1024} KiB, the limit for settings. Is it a data file?")
    encoding, notice = find_encoding(path, io.BytesIO(data))
    if notice:
        notify(notice)
    return decoded(io.BytesIO(data), encoding).read()


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def find_encoding(path: Path, file: BinaryIO) -> tuple[str, str | None]:
    """The encoding in which all of the file is valid, and what to tell the user if that is a guess."""
    head = file.read(4)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    encoding = marked or "UTF-8"
    if (bad := _first_bad_byte(path, file, encoding)) is None:
        return encoding, None
    if marked or not _is_western(file):
        cause = "The file is damaged" if marked else "The file is damaged, or mixes encodings, or has an unknown one"
        raise UsageError(f"{bad} is not valid {encoding}. {cause}. Mend it, and save it as UTF-8.")
    return _WESTERN, f"{bad} is not UTF-8, so the file is read as {_WESTERN}. If that is wrong, save it as UTF-8."


def decoded(file: BinaryIO, encoding: str) -> io.TextIOWrapper:
    """From the start, without the byte-order mark and with `\\n` line ends."""
    file.seek(next((len(mark) for mark in _MARKS if _starts_with(file, mark)), 0))
    return io.TextIOWrapper(file, encoding)


def _starts_with(file: BinaryIO, mark: bytes) -> bool:
    file.seek(0)
    return file.read(len(mark)) == mark


def _first_bad_byte(path: Path, file: BinaryIO, encoding: str) -> str | None:
    file.seek(0)
    decoder, line = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True), 1
    while True:
        data = file.read(CHUNK)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += len(re.findall(r"\r\n?|\n", error.object[: error.start].decode(encoding, "replace")))
            return f"{path}, line {line}: byte 0x{error.object[error.start]:02x}"
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UsageError(
                f"{path}, line {line}: a NUL byte, so the file is binary, or UTF-16 without a byte-order mark. "
                "Save it as UTF-8 text."
            )
        if not data:
            return None
        line += text.count("\n")


def _is_western(file: BinaryIO) -> bool:
    file.seek(0)
    chunks = codecs.iterdecode(iter(lambda: file.read(CHUNK), b""), "utf-8", "surrogateescape")
    return not any(map(_NOT_WESTERN.search, chunks))
