"""Values of recipes and flags. Each stays text until the type of its setting says what it means.

YAML 1.1 guesses instead: it reads `1e-5` as a string, `no` as false, and the revision `0123456` as an octal number.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ..errors import UsageError
from ..messages import suggest
from .yaml_text import Bare, NotYAML, load_yaml

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SHORT_BOOLEANS = {"t": True, "y": True, "1": True, "f": False, "n": False, "0": False}
_NUMBER = re.compile(r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?|\.inf)", re.IGNORECASE | re.ASCII)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
_NO_FIT: Any = object()


def convert(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, in plain lists, dicts and scalars."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    shapes = {_shape(option) for option in options}
    if value is None or (isinstance(value, Bare) and value == "None" and not shapes & {str, Any}):
        if shapes & {NoneType, Any}:
            return None
        raise UsageError(f"`{name}` has no value. Give it one, or remove it.")
    if value is True:  # a flag with nothing after it
        if shapes & {bool, Any}:
            return True
        raise UsageError(f"`--{name}` needs a value.")
    if isinstance(value, Bare) and value.startswith(("[", "{")) and shapes & {list, dict, Any}:
        with suppress(NotYAML):  # a flag's list or mapping, unless it is a regular expression
            value = load_yaml(value, f"`{name}`")
    if isinstance(value, str) and (enum := next((option for option in options if _shape(option) is Enum), None)):
        return check_known(name, str(value), [member.value for member in enum])
    if type(value) is str and str in options:  # it was quoted
        return value
    # Text fits `str`, and anything fits a list of one, so those are tried last.
    for option in sorted(options, key=lambda option: {str: 1, list: 2, Any: 3}.get(_shape(option), 0)):
        if (result := _fit(name, value, option)) is not _NO_FIT:
            return result
    wanted = " or ".join(sorted(_WANTED[shape] for shape in shapes if shape in _WANTED)) or "a list"
    raise UsageError(f"`{name}` must be {wanted}; got {value!r:.80}.")


def convert_all(values: Mapping[str, Any], hints: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Convert the options of `owner`, all of which must be in `hints`."""
    for key in values:
        if key not in hints:
            raise UsageError(f"`{owner}` has no option `{key}`.{suggest(str(key), hints)}")
    return {str(key): convert(f"{owner}.{key}", value, hints[key]) for key, value in values.items()}


def check_known(name: str, value: str, choices: Iterable[str]) -> str:
    if value not in choices:
        raise UsageError(f"`{name}` cannot be `{value}`.{suggest(value, choices)}")
    return value


def _shape(hint: Any) -> Any:
    """Which of the kinds that a recipe can spell a type is. `Any` if it is none of them."""
    kind = get_origin(hint) or hint
    if kind is Literal:
        return type(get_args(hint)[0])
    if kind in (NoneType, bool, int, float, str):
        return kind
    if isinstance(kind, type):
        if issubclass(kind, Enum):
            return Enum
        if dataclasses.is_dataclass(kind) or issubclass(kind, Mapping):
            return dict
        if get_origin(hint) and issubclass(kind, Iterable) and kind is not tuple:
            return list
    return Any


def _fit(name: str, value: Any, hint: Any) -> Any:
    shape = _shape(hint)
    if shape is Any:
        return _guess(value)
    if shape is list:
        items = value if isinstance(value, list) else [value]
        return [convert(name, item, (get_args(hint) or [Any])[0]) for item in items]
    if shape is dict and isinstance(value, dict):
        if dataclasses.is_dataclass(hint):
            return convert_all(value, get_type_hints(hint), name)
        if get_args(hint) == (str, str):
            return {str(key): convert(f"{name}.{key}", item, str) for key, item in value.items()}
        return _guess(value)
    if not isinstance(value, str):
        return _NO_FIT
    if shape is str:
        return check_known(name, str(value), get_args(hint)) if get_origin(hint) is Literal else str(value)
    if shape is bool:
        return (_BOOLEANS | _SHORT_BOOLEANS).get(value.lower(), _NO_FIT)
    if shape in (int, float) and _NUMBER.fullmatch(value):
        number = _number(value)
        if shape is float:
            return number  # 100 stays whole: `test_split_size` tells a count from a share by its type
        return int(number) if number % 1 == 0 else _NO_FIT
    return _NO_FIT


def _guess(value: Any) -> Any:
    """Where no type is declared, YAML's own reading, but with `1e-5` a number."""
    if isinstance(value, dict):
        return {_number(k) if str(k).isdecimal() else str(k): _guess(v) for k, v in value.items()}
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if isinstance(value, Bare):
        return _number(value) if _NUMBER.fullmatch(value) else _BOOLEANS.get(value.lower(), str(value))
    return value


def _number(text: str) -> int | float:
    try:
        return int(text)
    except ValueError:
        return float(text.lower().replace(".inf", "inf"))
