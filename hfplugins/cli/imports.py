"""Importing the functions and classes that a recipe writes as `module:name`, and acting on another's import."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ..errors import UsageError
from ..messages import suggest


def names_code(value: Any) -> bool:
    return isinstance(value, str) and ":" in value and not os.path.exists(value)


def function_or_name(value: Any) -> Any:
    return import_named(value) if names_code(value) else value


def import_named(source: str) -> Any:
    module_name, _, attribute = source.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]) or module_name.endswith(".py"):
        raise UsageError(f"`{source}` is not an import path. Write `my_module:name` for my_module.py.")
    if os.getcwd() not in sys.path:  # `python -m` puts it there, an installed command does not
        sys.path.insert(0, os.getcwd())
    try:  # any other error in the user's module is shown best by its traceback
        module = import_module(module_name)
    except SyntaxError as error:
        raise UsageError(f"`{source}`: {error.filename}, line {error.lineno}: {error.msg}.") from error
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise UsageError(f"`{source}`: importing it needs `{error.name}`, which is not installed.") from error
        raise UsageError(f"`{source}`: there is no module `{module_name}` here or on the Python path.") from error
    if not hasattr(module, attribute):
        public = [name for name in dir(module) if not name.startswith("_")]
        raise UsageError(f"`{module_name}` has no `{attribute}`.{suggest(attribute, public)}")
    if isinstance(found := getattr(module, attribute), str | int | float | ModuleType | None):
        raise UsageError(f"`{source}` is {found!r:.60}, and not a function or a class.")
    return found


def when_imported(name: str, act: Callable[[Any], None]) -> None:
    """Call `act` with a module as soon as it has been imported."""
    if name in sys.modules:
        act(sys.modules[name])
        return

    class Finder(MetaPathFinder):
        def find_spec(self, fullname: str, *args: Any, **kwargs: Any) -> Any:
            if fullname != name:
                return None
            sys.meta_path.remove(self)
            try:
                spec: Any = find_spec(name)
            finally:
                sys.meta_path.insert(0, self)  # a lookup need not be followed by an import
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                act(module)

            spec.loader.exec_module = execute_and_act
            return spec

    sys.meta_path.insert(0, Finder())
