"""What errors, notices and tables share: their wording, and keeping a user's text from steering the terminal."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from rich.text import Text

from .errors import UsageError

_MOST_LISTED = 12
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}  # not tab or newline


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append, with the nearest known name, or all of them if they are few."""
    known = list(known)
    if nearest := get_close_matches(name.lower(), known, n=1):
        return f" Did you mean `{nearest[0]}`?"
    return f" Choose from {listed(known)}." if 0 < len(known) <= _MOST_LISTED else ""


def listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def in_words(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def printable(text: str) -> str:
    """`text` with its control characters written out, so that a terminal shows them and does not obey them."""
    return text.translate(_CONTROLS)


def cell(text: object) -> Text:
    """A table's cell that is neither markup nor a command to the terminal."""
    return Text(printable(str(text)))


def notify(message: str) -> None:
    """As `ranks.report`, but for before torch is imported or the processes have joined."""
    if os.environ.get("RANK", "0") == "0":
        logging.getLogger("hfplugins").warning(message)


@contextmanager
def explained(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report these errors, with which a library refuses a user's input, as that user's mistake."""
    try:
        yield
    except kinds as error:
        raise UsageError(f"{context}: {error}") from error
