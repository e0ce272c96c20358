"""`Result`: what a reader in `results/` makes of a run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..page import Html, Tone, tag

MOST_EXAMPLES = 20


@dataclass(frozen=True)
class Result:
    """A run's headline is its first bad result, or else its first. A `minor` one leads only if all are minor."""

    sentence: str
    tone: Tone
    rows: dict[str, str] = field(default_factory=dict)  # of the table, by title
    title: str = ""  # of the section
    section: Sequence[Html] = ()  # of the page, which says all that `rows` do
    step: int | None = None  # of the weights that were measured
    minor: bool = False


def note(text: str) -> Html:
    return tag("p", text, class_="note")


def first_examples(examples: Sequence[Html], total: int, file: str) -> list[Html]:
    shown = list(examples[:MOST_EXAMPLES])
    return shown + [note(f"{file} has {total - len(shown)} more.")] * (total > len(shown))


def counted(number: int, noun: str) -> str:
    return f"{number:,d} {noun}{'s' * (number != 1)}"
