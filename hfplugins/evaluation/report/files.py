"""Reading a run's files, with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...data.text import read_text
from ...errors import UsageError, check_format_version
from ...messages import explained, printable


def read_json(path: Path) -> dict[str, Any]:
    with explained(f"{path} is not JSON", json.JSONDecodeError, RecursionError):
        content = json.loads(read_text(path))
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return content


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def is_result(path: Path) -> bool:
    """Whether a file with a common name is there and ours. JSON without a `format_version` is the user's own."""
    if not path.is_file():
        return False
    with suppress(ValueError, RecursionError, OSError):  # reading it will name the damage
        return isinstance(content := json.loads(path.read_bytes()), dict) and "format_version" in content
    return True


@contextmanager
def opened(path: Path, newest_version: int) -> Iterator[dict[str, Any]]:
    """The content of a result file. A key that the block misses, or a value that it cannot use, is the file's fault."""
    content = read_json(path)
    with blaming(path):
        check_format_version(path, content.get("format_version", 1), newest_version)
        yield content


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else f"a value cannot be used ({error})"
        raise UsageError(printable(f"{path} is damaged: {cause}. Restore it, or move it away.")) from error
