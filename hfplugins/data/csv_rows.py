"""The rows of a CSV or TSV file. A cell stays text, so that `007` or `None` reaches the model as written."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from ..errors import UsageError
from ..messages import listed
from .columns import Columns

_HEAD_LINES = 100  # among which the header is looked for
_MOST_TITLES = 10
_LONGEST_CELL = 2**27  # where a quote that is never closed is given up on

_Record = tuple[int, list[str]]  # with the line on which it starts


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int
    has_title: bool
    fit: tuple[int, int, int]  # the header's known names, the rows as wide as it, and its width


def csv_rows(
    path: Path, file: TextIO, columns: Columns, notify: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = list(islice(file, _HEAD_LINES))
    if head and head[0].startswith("```"):  # it would pass for a title, and its end for a row
        raise UsageError(f"{path}, line 1: this is a Markdown fence. Remove it, and the one at the end.")
    delimiters = "\t" if path.suffix.lower() == ".tsv" else ",;\t|"
    if head and (hint := re.match(r'"?sep=([^"\n])"?\W*\n', head[0])):  # Excel's
        head[0], delimiters = "\n", hint[1]
    if not (layouts := [layout for each in delimiters if (layout := _layout(head, each, columns))]):
        return
    layout = max(layouts, key=lambda each: each.fit)
    if layout.has_title:
        notify(f"{path}: the header is on line {layout.header_line}, and what is above it is taken for a title.")
    lines = head[layout.header_line - 1 :]
    unquoted = re.sub(r'"[^"]*"', "name", lines[0])
    padded = unquoted.count(f"{layout.delimiter} ") == unquoted.count(layout.delimiter) > 0
    records = _records(path, chain(lines, file), layout.delimiter, layout.header_line, padded=padded, strict=True)
    line, cells = next(records)
    header = [cell.strip() for cell in cells]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise UsageError(f"{path}, line {line}: the header has {listed(sorted(repeated))} more than once.")
    width = max(place for place, name in enumerate(header, 1) if name)
    doubted = False
    for line, cells in records:
        if [cell.strip(" \ufeff") for cell in cells] == header:
            raise UsageError(f"{path}, line {line}: this row repeats the header. Remove it.")
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} value(s), but the header has {width}: {listed(header[:width])}. "
                f"A header must name the columns, and a value that holds {layout.delimiter!r} needs double quotes."
            )
        if layout.delimiter == "\t" and not doubted and (doubted := _may_hide_rows(cells)):
            notify(
                f"{path}, line {line}: a quoted value runs over lines that look like rows. If they are rows, put "
                'each value that begins with " in quotes, and write "" for those inside.'
            )
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _may_hide_rows(cells: list[str]) -> bool:
    """Many programs write TSV without quoting, so a quote that opens a value may be part of it."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)


def _layout(head: list[str], delimiter: str, columns: Columns) -> _Layout | None:
    """Where the header would be, if this were the separator."""
    records: list[_Record] = []
    with suppress(UsageError):
        records.extend(_records(Path(), head, delimiter, 1, padded=True, strict=False))
    if not records:
        return None
    known = [sum(map(columns.knows, cells)) for _, cells in records[: _MOST_TITLES + 1]]
    widths = [len(cells) for _, cells in records]
    wide = next((place for place, (_, cells) in enumerate(records) if sum(bool(c.strip()) for c in cells) > 1), None)
    place = known.index(max(known)) if any(known) else None
    # Under a line of several values, one known name is as likely a value as a header.
    if place is None or (wide is not None and wide < place and known[place] < 2):
        is_table = wide is not None and wide < len(known) and widths[wide:].count(widths[wide]) > 1
        place = wide if wide is not None and is_table else 0
    alike = widths[place:].count(widths[place]) if widths[place] > 1 else 0
    return _Layout(delimiter, records[place][0], place > 0, (known[place], alike, widths[place]))


def _records(
    path: Path, lines: Iterable[str], delimiter: str, first: int, *, padded: bool, strict: bool
) -> Iterator[_Record]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=strict), first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise UsageError(f'{path}, line {line}: {error}. Close every quote, and write "" for one inside.') from error
