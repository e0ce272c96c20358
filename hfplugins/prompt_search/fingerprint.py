"""A fingerprint of all that a served target's function holds or refers to, and that may choose its answers.

Hashing the pickled function, as `datasets` does, would not do: an API client cannot be pickled, an environment
variable is not seen, and a new API key or a count of calls would discard answers that were paid for.
"""

import hashlib
import inspect
import os
import re
import sys
from collections import ChainMap, UserDict
from collections.abc import Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, MappingProxyType, ModuleType
from typing import Any

# What may change at a restart. A name that is missing here costs calls, and one too many would give wrong answers.
NOT_A_SETTING = re.compile(
    r"(.*[-_])?(api[-_]?key|(access|auth|api|hf|bearer)[-_]token|secret(_key)?|password|timeout|max_retries)"
    r"|token|authorization",
    re.IGNORECASE,
)
_PLAIN = (str, bytes, int, float, type(None), Enum, PurePath, re.Pattern)
_ADDRESSES = ("base_url", "name_or_path")  # by which a library's client or model says what it stands for
_DEPTH = 60


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def name_of(function: Any) -> str:
    """`module:name` of a function, or of an object's class."""
    if isinstance(function, partial):
        return name_of(function.func)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


class Settings:
    """A function's code, arguments, attributes, closure, globals and environment variables.

    What changes while the function runs, such as a count of calls, is its state and no setting. `state` holds the
    paths of those values. Paths are digests, so that neither a name nor a value is ever written in clear.
    """

    def __init__(self, function: Any) -> None:
        self.state: set[str] = set()
        self._function = function
        self._package = name_of(function).partition(":")[0].partition(".")[0]

    def values(self, state: Collection[str] | None = None) -> dict[str, str]:
        """Each setting by its path, without those in `state`, by default the known ones."""
        return dict(self._walk(self._function, "", self.state if state is None else set(state), (), {}))

    def fingerprint(self, state: Collection[str] | None = None) -> str:
        return digest(repr(sorted(self.values(state).items())))

    def exclude_changes_since(self, before: dict[str, str]) -> None:
        """Count as state whatever differs from `before`, the `values` ahead of a call."""
        after = self.values()
        self.state |= {path for path, value in before.items() if after.get(path) != value}
        self.state |= self.values().keys() - before.keys()

    def _walk(
        self, value: Any, path: str, state: set[str], above: tuple[Any, ...], seen: dict[int, Any]
    ) -> Iterator[tuple[str, str]]:
        if path in state:
            return
        if isinstance(value, _PLAIN):
            is_variable = isinstance(value, str) and value.isidentifier() and not NOT_A_SETTING.fullmatch(value)
            yield path, repr((value, os.environ.get(str(value))) if is_variable else value)  # it may name one
            return
        if len(above) > _DEPTH or id(value) in seen or any(value is each for each in above):
            return
        if isinstance(value, list | tuple | set | frozenset):
            if isinstance(value, list) and value:  # in a reused list of messages, the system prompt stays
                yield from self._walk(value[0], digest(f"{path}/0")[:12], state, (*above, value), seen)
            if (path := digest(f"{path}/items")[:12]) not in state:
                items = [repr(sorted(self._walk(each, "", set(), (*above, value), seen))) for each in list(value)]
                yield path, digest(repr(items if isinstance(value, list | tuple) else sorted(items)))
        else:
            if not isinstance(value, dict):  # functions and classes refer to each other along many paths
                seen[id(value)] = value
            parts = self._parts(value, nested=bool(above) and self._is_library_object(above[-1]))
            if not (isinstance(value, dict) and parts):
                yield path, name_of(value)
            for name, part in parts.items():
                if not NOT_A_SETTING.fullmatch(str(name)):
                    yield from self._walk(part, digest(f"{path}/{name}")[:12], state, (*above, value), seen)

    def _parts(self, value: Any, *, nested: bool) -> dict[Any, Any]:
        """What `value` holds, by name. It is `nested` if a library's object holds it."""
        if isinstance(value, dict | MappingProxyType | UserDict | ChainMap):
            return dict(value)
        if isinstance(value, partial):
            return {"<function>": value.func, **_arguments(value)}
        if inspect.ismethod(value):
            return {"<function>": value.__func__, "<self>": value.__self__}
        if inspect.isfunction(value):
            return _closure(value) | (self._references(value) if self._is_user_code(value) else {})
        if isinstance(value, ModuleType):
            return {}
        if isinstance(value, type):
            own = (vars(base) for base in reversed(value.__mro__) if self._is_user_code(base))
            return {k: v for each in own for k, v in each.items() if k in ("__call__", "__init__") or k[:2] != "__"}
        if self._is_user_code(type(value)):
            return {"<class>": type(value), **_attributes(value)}
        # The inside of a library's object, such as a pool of connections, differs from one process to the next.
        parts = {name: str(getattr(value, name)) for name in _ADDRESSES if hasattr(value, name)}
        public = {k: v for k, v in _attributes(value).items() if k == "__wrapped__" or not k.startswith("_")}
        return parts if nested else public | parts

    def _references(self, function: Any) -> dict[str, Any]:
        """The code of a user's function, its defaults, and the globals that it names."""
        codes = list(_codes(function.__code__))
        names = [name for code in codes for name in code.co_names]
        constants = [each for code in codes for each in code.co_consts if not isinstance(each, CodeType)]
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        for module in [each for each in found.values() if isinstance(each, ModuleType) and self._is_user_code(each)]:
            found |= {name: vars(module)[name] for name in names if name in vars(module)}
        parameters = inspect.signature(function, follow_wrapped=False).parameters
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        code = [names, constants, [code.co_code for code in codes]]
        return {"<code>": code, "<globals>": found, "<defaults>": defaults}

    def _is_library_object(self, value: Any) -> bool:
        is_code = inspect.isroutine(value) or isinstance(value, partial | type)
        return not (is_code or isinstance(value, dict | list | tuple) or self._is_user_code(type(value)))

    def _is_user_code(self, value: Any) -> bool:
        """Whether a module, class or function is of the target's own package, or of none that is installed."""
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
        package, file = name.partition(".")[0], str(getattr(sys.modules.get(name), "__file__", ""))
        if package in (*sys.stdlib_module_names, "hfplugins"):
            return False
        return package == self._package or not re.search(r"(site|dist)-packages", file)


def _arguments(function: partial[Any]) -> dict[Any, Any]:
    """By name where the function tells it, so that a credential is known also when it is given by position."""
    with suppress(TypeError, ValueError):
        return dict(inspect.signature(function.func).bind_partial(*function.args, **function.keywords).arguments)
    return {"<arguments>": function.args, **function.keywords}


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


def _attributes(value: Any) -> dict[str, Any]:
    members = (each for base in type(value).__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    slots = {name: getattr(value, name, None) for name, member in members if inspect.ismemberdescriptor(member)}
    return slots | dict(getattr(value, "__dict__", {}))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
