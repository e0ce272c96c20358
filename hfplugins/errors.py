"""The error for a user's mistake, and the checks of options that raise it."""

import math
from numbers import Integral, Real


class UsageError(ValueError):
    """A setting, input or combination that cannot work. The message gives the cause and the way out."""


class GuardError(UsageError):
    """The model fails the limits of a `GuardCallback`."""


class NonFiniteError(UsageError, FloatingPointError):
    """Training has reached a loss or weights that are NaN or infinite."""


def check_number(name: str, value: float, *, below: float = math.inf) -> float:
    """Return `value` as a float if it lies in [0, below)."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < below:
        limit = "a finite number, 0 or more" if below == math.inf else f"a number from 0 up to, but not, {below:g}"
        raise UsageError(f"`{name}` must be {limit}; got {value!r}.")
    return float(value)


def check_count(name: str, value: int, *, least: int = 1) -> int:
    """Return `value` if it is a whole number, `least` or more."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise UsageError(f"`{name}` must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def check_flag(name: str, value: bool) -> bool:
    """Return `value` if it is a truth value. The text "false" would count as true."""
    if not isinstance(value, bool):
        raise UsageError(f"`{name}` must be True or False; got {value!r}.")
    return value


def check_choice(name: str, value: str, *choices: str) -> str:
    """Return `value` if it is one of `choices`."""
    if value not in choices:
        raise UsageError(f"`{name}` must be {' or '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_format_version(path: object, version: int, newest: int) -> None:
    """Refuse a file of ours that a later release wrote."""
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this hfplugins reads up to {newest}. Upgrade hfplugins."
        )
