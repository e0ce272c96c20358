"""Building the callbacks that a recipe lists."""

import inspect
from dataclasses import dataclass
from typing import Any, get_type_hints

from datasets import Dataset
from transformers import TrainerCallback

import hfplugins

from ..data.sources import Source, read_dataset
from ..errors import UsageError
from ..integration.hooks import plugin_name, unique_names
from ..messages import explained, listed, suggest
from ..plugin import Plugin
from .imports import import_named, names_code
from .recipe import Recipe
from .values import convert_all
from .yaml_text import Bare

_PROBES = ("probes", "benign_probes")


@dataclass(frozen=True)
class Entry:
    """One of a recipe's plugins."""

    name: str  # in flags, logs and checkpoints
    source: str  # the recipe's `name`
    options: dict[str, Any]  # with the defaults, and datasets by name
    given: tuple[str, ...]  # the options that the user set
    datasets: dict[str, Dataset]
    callback: TrainerCallback

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.source


def build_plugins(recipe: Recipe) -> list[Entry]:
    classes = [_find_class(entry["name"]) for entry in recipe.plugins]
    entries = {name: dict(entry) for name, entry in zip(unique_names(classes), recipe.plugins, strict=True)}
    for flag, value in recipe.plugin_flags.items():
        name, _, option = flag.partition(".")
        if name not in entries:
            raise UsageError(f"`--plugins.{flag}`: the recipe has no plugin `{name}`.{suggest(name, entries)}")
        if option in ("", "name"):
            raise UsageError(f"`--plugins.{flag}` names no option. Write `--plugins.{name}.OPTION VALUE`.")
        entries[name][option] = value
    return [_build(name, cls, entry) for (name, entry), cls in zip(entries.items(), classes, strict=True)]


def built_in() -> dict[str, type]:
    public = (getattr(hfplugins, name) for name in hfplugins.__all__)
    return {plugin_name(c): c for c in public if isinstance(c, type) and issubclass(c, Plugin) and c is not Plugin}


def _find_class(source: str) -> type:
    if ":" not in source:
        if source not in (known := built_in()):
            raise UsageError(f"Unknown plugin `{source}`.{suggest(source, known)} Name your own as `module:Class`.")
        return known[source]
    cls = import_named(source)
    if not (isinstance(cls, type) and issubclass(cls, TrainerCallback)):
        raise UsageError(f"`{source}` is not a subclass of `hfplugins.Plugin` or `transformers.TrainerCallback`.")
    return cls


def _build(name: str, cls: type, entry: dict[str, Any]) -> Entry:
    source = str(entry.pop("name"))
    parameters = inspect.signature(cls).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    declared = _declared_types(cls)
    hints = {key: declared.get(key, Any) for key in [*named, *(entry if takes_any else [])]}
    sources = [key for key, v in entry.items() if _names_rows(str(key), v, source)]
    functions = [key for key, v in entry.items() if _names_function(str(key), v, source)]
    texts = [key for key, v in entry.items() if key in (*_PROBES, "judge") and _is_texts(v) and ":" not in source]
    spelt: dict[str, Any] = dict.fromkeys(sources, str | Source) | dict.fromkeys(functions, str)
    spelt |= dict.fromkeys(texts, list[str])
    given = convert_all(entry, {key: spelt.get(key, hint) for key, hint in hints.items()}, f"plugins.{name}")
    if missing := [key for key, default in named.items() if default is inspect.Parameter.empty and key not in given]:
        raise UsageError(f"`plugins.{name}` needs {listed(missing)}.")
    with explained(f"`plugins.{name}`", ValueError):
        datasets = {str(key): read_dataset(given[key]) for key in sources}
        callback = cls(**given | datasets | {str(key): import_named(given[key]) for key in functions})
    return Entry(name, source, named | given, tuple(given), datasets, callback)


def _names_rows(key: str, value: Any, source: str) -> bool:
    is_probes = key in _PROBES and ":" not in source and not _is_texts(value)
    return (key.endswith("_dataset") or is_probes) and isinstance(value, str | dict)


def _names_function(key: str, value: Any, source: str) -> bool:
    if not isinstance(value, str):
        return False
    is_judge = key == "judge" and ":" not in source and not _is_texts(value)
    return key.endswith("_fn") or (is_judge and names_code(value))


def _is_texts(value: Any) -> bool:
    """Whether it is a list of texts, from the file or from a flag."""
    if isinstance(value, Bare):
        return value.startswith("[")
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _declared_types(cls: Any) -> dict[str, Any]:
    try:
        return get_type_hints(cls.__init__)
    except NameError:  # names imported for type checkers only
        return {}
