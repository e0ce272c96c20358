"""The rows of a CSV or TSV file. A cell stays text, so that `007` or `None` reaches the model as written."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any, NamedTuple, TextIO

from ..errors import UsageError
from ..messages import listed
from .columns import FORMAT_COLUMNS, LIST_COLUMNS, Columns
from .json_rows import unique_keys
from .text import BadRow, refuse_nul

_HEAD_LINES = 100  # among which the header is looked for
_MOST_TITLES = 10
_LONGEST_CELL = 2**27  # where a quote that is never closed is given up on
_QUOTING = 'Put a value that begins with " in quotes, and write "" for each quote inside'
_CHAT = re.compile(r"""(?s)\[\s*\{(\s*["'](role|content)["']\s*:|(?=.*["']role["']\s*:)(?=.*["']content["']\s*:))""")
_STRING = re.compile(r"""(?s)"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")


class _Record(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    typed: str  # with its quotes and separators

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def csv_rows(
    file: TextIO, delimiters: str, columns: Columns, on_title: Callable[[int], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its line. `on_title` gets the header's line, if lines above it are skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = list(islice(file, _HEAD_LINES)) or [""]
    refuse_nul(1, head[0])
    if head[0].startswith("```"):  # it would pass for a title, and its end for a row
        raise BadRow(1, "this is a Markdown fence. Remove it, and the one at the end")
    if hint := re.match(r'"?sep=([^"\n])"?\W*\n', head[0]):  # Excel's
        head[0], delimiters = "\n", hint[1]
    if not (found := [each for delimiter in delimiters if (each := _find_header(head, delimiter, columns))]):
        return
    _, delimiter, (*titles, top) = max(found, key=lambda each: each[0])
    unquoted = re.sub(r'"[^"]*"', "name", top.typed)
    padded = unquoted.count(f"{delimiter} ") == unquoted.count(delimiter) > 0
    records = _records(chain(head[top.line - 1 :], file), delimiter, top.line, skipinitialspace=padded, strict=True)
    header = [cell.strip() for cell in next(records).cells]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise BadRow(top.line, f"the header has {listed(sorted(repeated))} more than once")
    width = max(place for place, name in enumerate(header, 1) if name)
    if row := _full_row(titles, top, delimiter, padded):
        raise BadRow(
            top.line,
            f"this looks like the header, but line {row.line} has the columns {listed(row.cells)}. "
            "Map those with `dataset_columns`, or remove the lines above the header",
        )
    if titles:
        on_title(top.line)
    quotes = _Quotes() if delimiter == "\t" and '"' not in top.typed else None
    for line, cells, typed in records:
        if [cell.strip(" \ufeff") for cell in cells] == header:
            raise BadRow(line, "this row repeats the header. Remove it")
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise BadRow(
                line,
                f"{len(cells)} value(s), but the header has {width}: {listed(header[:width])}. "
                f"A header must name the columns, and a value that holds {delimiter!r} needs double quotes",
            )
        if quotes and (doubtful := quotes.doubtful_line(line, cells, typed)):
            raise BadRow(doubtful, f"these quotes may be part of the text, or may only enclose it. {_QUOTING}")
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def has_header(file: TextIO, columns: Columns) -> bool:
    """Whether a text opens with a known column, or has several in a line near its top."""
    head = list(islice(file, _MOST_TITLES + 1)) or [""]
    file.seek(0)
    cells = ([cell.strip().strip('"') for cell in re.split("[\t,;|]", line)] for line in head)
    has_several = any(sum(map(columns.knows, own)) > 1 for own in cells)
    return has_several or any(map(columns.knows, head[0].split("\t")))


def _find_header(
    head: list[str], delimiter: str, columns: Columns
) -> tuple[tuple[int, ...], str, list[_Record]] | None:
    """How well the separator fits, the separator, and the records down to the header that it would give."""
    records: list[_Record] = []
    with suppress(BadRow):
        records.extend(_records(head, delimiter, 1, skipinitialspace=True))
    if not records:
        return None
    known = [sum(map(columns.knows, record.cells)) for record in records[: _MOST_TITLES + 1]]
    widths = [len(record.cells) for record in records]
    wide = next((place for place in range(len(known)) if records[place].filled > 1), None)
    place = known.index(max(known))
    # Under a line of several values, one known name is as likely a value as a header.
    if wide is not None and (not known[place] or (wide < place and known[place] < 2)):
        place = wide if widths[wide:].count(widths[wide]) > 1 else 0
    alike = widths[place:].count(widths[place]) if widths[place] > 1 else 0
    return (known[place], alike, widths[place]), delimiter, records[: place + 1]


def _full_row(titles: list[_Record], header: _Record, delimiter: str, padded: bool) -> _Record | None:
    """The first line above the header that is a row like those below, and so must not be dropped as a title."""
    if header.filled == 1:  # then only a single line above a blank one is a title
        return titles[0] if titles and (len(titles) > 1 or titles[0].line == header.line - 1) else None
    # pandas gives its index no name.
    full = [title for title in titles if title.filled + (not title.cells[0].strip()) >= header.filled]
    if len(full) == 1 and not padded and full[0].typed.count(f"{delimiter} ") == full[0].typed.count(delimiter):
        return None  # a sentence with commas
    return full[0] if full else None


def _records(lines: Iterable[str], delimiter: str, first: int, **dialect: Any) -> Iterator[_Record]:
    """Those that are not empty."""
    lines, copy = tee(lines)
    reader, line = csv.reader(lines, delimiter=delimiter, **dialect), first
    try:
        for cells in reader:
            typed = "".join(islice(copy, first + reader.line_num - line))
            refuse_nul(line, typed)
            if any(map(str.strip, cells)):
                yield _Record(line, cells, typed.removesuffix("\n"))
            line = first + reader.line_num
    except csv.Error as error:
        raise BadRow(line, f"{error}. {_QUOTING}") from error


class _Quotes:
    """Many programs write TSV without quoting. The others quote all values, or those that need it.

    Excel also quotes each value with a comma, so such quotes are in doubt only beside a comma that has none.
    """

    def __init__(self) -> None:
        self._quoted_comma, self._has_bare_comma = 0, False

    def doubtful_line(self, line: int, cells: list[str], typed: str) -> int:
        """A line so far whose quotes may be part of its text, or 0."""
        pieces, lines = typed.split("\t"), typed.split("\n")
        if len(cells) > 1 and typed == "\t".join('"' + cell.replace('"', '""') + '"' for cell in cells):
            return 0
        needless = [cell for cell in cells if re.fullmatch('[^\t\n"]+', cell) and f'"{cell}"' in pieces]
        hides_rows = len(lines) > 1 and all(each.count("\t") == len(cells) - 1 > 0 for each in lines if each)
        if hides_rows or any("," not in cell for cell in needless):
            return line
        self._quoted_comma = self._quoted_comma or line * bool(needless)
        self._has_bare_comma |= any("," in cell and cell in pieces for cell in cells)
        return self._quoted_comma * self._has_bare_comma


def read_cell(column: str, row: dict[str, str], columns: Columns) -> Any:
    """Only a column that trainers read as a list is parsed, so other text may look like anything."""
    cell, text = row[column], row[column].strip()
    if column in FORMAT_COLUMNS and not text and not columns.is_note(column, row):
        raise UsageError(f"`{column}` is empty. Fill it in, or remove the row")
    if column in columns.choices:
        is_list = text.startswith("[") and "|" not in _STRING.sub("", text)
        return _list(column, text, number=str) if is_list else cell or None
    if column in LIST_COLUMNS:
        return _list(column, text) if text.startswith("[") else cell or None
    return _list(column, text) if column in FORMAT_COLUMNS and column != "text" and _CHAT.match(text) else cell


def _list(column: str, text: str, number: type | None = None) -> Any:
    """A list as JSON has it, or as pandas writes it."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        with suppress(json.JSONDecodeError):
            return json.loads(text, strict=False, parse_int=number, parse_float=number, object_pairs_hook=unique_keys)
        if not re.search(r"'\s*'", _STRING.sub("'", text)):  # NumPy prints no commas, and Python would join the texts
            with warnings.catch_warnings(action="ignore"):
                return json.loads(json.dumps(ast.literal_eval(text)))  # which refuses what JSON cannot hold
    raise UsageError(f'`{column}` begins as a list and is none: {text!r:.60}. Write it as JSON, such as ["a", "b"]')
