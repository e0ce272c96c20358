"""The rows of a JSON or JSONL file. `json` parses them one at a time, so that a large array is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from .text import BadRow

CHUNK = 2**20  # characters
_GAP = re.compile(r"[\s,\ufeff]*")  # between rows. Files that were joined keep their byte-order marks
_BRACKETS = {("at the start", "["): "in the array", ("in the array", "]"): "after the array"}
_LONGEST_TOKEN = 16  # but for a string


class WrittenFloat(float):
    """A number with a point or an exponent, whose `str` is what the file has: `2.50` is not `2.5` to a model."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def json_rows(file: TextIO) -> Iterator[tuple[int, Any]]:
    """One array of rows, or rows one after another, each with its line. Both turn up under either suffix."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=WrittenFloat)
    text, start, line, state = "", 0, 1, "at the start"
    while True:
        end = _GAP.match(text, start).end()  # type: ignore[union-attr]
        start, line = end, line + text.count("\n", start, end)
        try:
            if (state, text[start : start + 1]) in _BRACKETS:
                state, end = _BRACKETS[state, text[start]], start + 1
            elif state == "after the array" and text[start:]:
                raise ValueError("more follows the array. Write one array of rows, or one object a line")
            else:
                row, end = decoder.raw_decode(text, start)
                state = "in lines" if state == "at the start" else state
                yield line, row
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_TOKEN
            if is_cut and (more := file.read(max(CHUNK, len(text) - start))):  # doubling keeps a long row linear
                text, start = text[start:] + more, 0
                continue
            if start == len(text):
                break
            where = line + text.count("\n", start, error.pos)
            found = repr(text[error.pos : error.pos + 20]) if text[error.pos :] else "the file's end"
            raise BadRow(line, f"invalid JSON ({error.msg.removesuffix(' at')} on line {where}, at {found})") from None
        except (ValueError, RecursionError) as error:
            raise BadRow(line, error if isinstance(error, ValueError) else "the row is nested too deeply") from None
        start, line = end, line + text.count("\n", start, end)
    if state == "in the array":
        raise BadRow(line, "the array is not closed, so the file may be cut short")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it, `json` keeps the last of two values in silence."""
    if len(result := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"`{next(key for key in keys if keys.count(key) > 1)}` appears twice in one object")
    return result
