"""Which of a dataset's columns is which: by the user's mapping, or by a known name in any case."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import UsageError
from ..messages import listed, printable

Formats = tuple[tuple[str, ...], ...]  # each a set of columns that is enough

# Trainers choose a format from the first row, so these must be in all rows or in none.
FORMAT_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected", "text", "input_ids")
_MAY_BE_NOTES = ("text", "completion", "chosen", "rejected")
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks")
LIST_COLUMNS = ("messages", "conversations", *_TOKEN_COLUMNS)
_CHOICE_COLUMNS = ("options", "answers")
_KNOWN = (*FORMAT_COLUMNS, *LIST_COLUMNS, *_CHOICE_COLUMNS, "input", "output", "query")
# The columns that make a format, and those that go with it.
_FAMILIES = {
    ("text",): (),
    ("messages",): (),
    ("conversations",): (),
    ("prompt", "completion"): (),
    ("chosen", "rejected"): ("prompt",),
    ("input_ids",): _TOKEN_COLUMNS,
}


@dataclass(frozen=True)
class Columns:
    """The columns that a trainer reads, and the dataset's own names for them."""

    mapping: Mapping[str, str] = field(default_factory=dict)  # from the name that is read to the dataset's own
    named: tuple[str | None, ...] = ()  # by settings such as `input_column`
    choices: tuple[str | None, ...] = _CHOICE_COLUMNS  # those that hold lists of texts
    default: str = "text"  # of rows that are only a string

    def __post_init__(self) -> None:
        sources = list(self.mapping.values())
        if twice := next((source for source in sources if sources.count(source) > 1), None):
            raise UsageError(f"The column `{twice}` is mapped twice. Give it one name.")

    @property
    def texts(self) -> tuple[str | None, ...]:
        """The columns in which a number is read as text."""
        return ("input", "output", *self.named, *self.choices)

    def knows(self, name: str) -> bool:
        return _folded(name) in self._known

    def is_note(self, name: str, own: Collection[str]) -> bool:
        """Whether a format's name, such as `text` or `rejected`, stands beside another format and is never read."""
        if name not in _MAY_BE_NOTES or name in self.mapping:
            return False
        weaker = [("text",), ("chosen", "rejected")] if name == "text" else [("text",)]  # SFT reads it beside a pair
        whole = [needed for needed in _FAMILIES if needed not in weaker and all(each in own for each in needed)]
        return bool(whole) and not any(name in needed for needed in whole)

    def rename(self, own: Sequence[str], *, known_too: bool = True) -> dict[str, str]:
        """The name under which each column is read. One whose name the mapping gives to another is left out."""
        names: dict[str, str] = {}
        unasked = [name for name in (*self.named, *self.choices, *(self._foldable(own) if known_too else ())) if name]
        for name, source in [*self.mapping.items(), *((name, name) for name in unasked)]:
            alike = [source] if source in own else [each for each in own if _folded(each) == _folded(source)]
            if name in names.values() or not (alike := [each for each in alike if each not in names]):
                continue
            if len(alike) > 1:
                raise UsageError(f"{listed(alike)} could each be `{source}`. Rename all but one")
            names[alike[0]] = name
        taken = set(names.values())
        return {each: names.get(each, printable(each)) for each in own if each in names or each not in taken}

    def _foldable(self, own: Sequence[str]) -> list[str]:
        """Beside a format that is spelt or mapped exactly, `Prompt` or `Labels` is only a note on the row."""
        exact = {*own, *self.mapping}
        whole = [more for needed, more in _FAMILIES.items() if exact.issuperset(needed)]
        rivals = set(_TOKEN_COLUMNS) if "input_ids" not in map(_folded, exact) else set()
        if whole or exact.intersection(self.named):
            rivals = {*FORMAT_COLUMNS, *LIST_COLUMNS}.difference(*whole)
        return [name for name in _KNOWN if name not in rivals]

    def require_mapped(self, source: str, own: Iterable[str]) -> None:
        folded = {_folded(name) for name in own}
        for name, wanted in self.mapping.items():
            if _folded(wanted) not in folded:
                hint = f" A mapping is written `{wanted}: {name}`, with the dataset's name last."
                raise UsageError(
                    f"{source} has no column `{wanted}` to read as `{name}`; it has {printable(listed(own))}."
                    + hint * (_folded(name) in folded)
                )

    @cached_property
    def _known(self) -> set[str]:
        return {_folded(name) for name in (*self.mapping.values(), *self.named, *self.choices, *_KNOWN) if name}


def check_columns(
    source: str, own: Sequence[str] | None, reader: str, formats: Formats, setting: str = "`dataset_columns: %s`"
) -> None:
    """`setting` shows where a mapping is written. A stream may not know its `own`."""
    if own is not None and not any(set(needed) <= set(own) for needed in formats):
        wanted = "; or ".join(" and ".join(f"`{column}`" for column in needed) for needed in formats)
        example = setting.replace("%s", "{" + ", ".join(f"{name}: NAME" for name in max(formats, key=len)) + "}")
        raise UsageError(f"{source} has the columns {listed(own)}. {reader} needs {wanted}. Map them with {example}.")


def _folded(name: str) -> str:
    return name.strip().casefold()
