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
from .imports import import_named, names_code
from .recipe import Recipe
from .values import convert_all
from .yaml_text import Bare

_PROBES = ("probes", "benign_probes", "prompts")
_HINTS = {"texts": list[str], "dataset": str | Source, "function": str}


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
    return [
        _build(name, cls, entry, recipe.encoding) for (name, entry), cls in zip(entries.items(), classes, strict=True)
    ]


def built_in() -> dict[str, type]:
    public = (getattr(hfplugins, name) for name in hfplugins.__all__ if name.endswith("Callback"))
    return {plugin_name(cls): cls for cls in public}


def _find_class(source: str) -> type:
    if ":" not in source:
        if source not in (known := built_in()):
            raise UsageError(f"Unknown plugin `{source}`.{suggest(source, known)} Name your own as `module:Class`.")
        return known[source]
    cls = import_named(source)
    if not (isinstance(cls, type) and issubclass(cls, TrainerCallback)):
        raise UsageError(f"`{source}` is not a subclass of `hfplugins.Plugin` or `transformers.TrainerCallback`.")
    return cls


def _build(name: str, cls: type, entry: dict[str, Any], encoding: str | None) -> Entry:
    source = str(entry.pop("name"))
    parameters = inspect.signature(cls).parameters.values()
    named = {p.name: p.default for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    kinds = {str(key): _kind(str(key), value, is_built_in=":" not in source) for key, value in entry.items()}
    declared = _declared_types(cls) | {key: _HINTS[kind] for key, kind in kinds.items() if kind}
    hints = {key: declared.get(key, Any) for key in [*named, *(entry if takes_any else [])]}
    given = convert_all(entry, hints, f"plugins.{name}")
    if missing := [key for key, default in named.items() if default is inspect.Parameter.empty and key not in given]:
        raise UsageError(f"`plugins.{name}` needs {listed(missing)}.")
    with explained(f"`plugins.{name}`", ValueError):
        datasets = {
            key: read_dataset(given[key], encoding, default="prompt" if key in _PROBES else "text")
            for key, kind in kinds.items()
            if kind == "dataset"
        }
        functions = {key: import_named(given[key]) for key, kind in kinds.items() if kind == "function"}
        callback = cls(**given | datasets | functions)
    return Entry(name, source, named | given, tuple(given), datasets, callback)


def _kind(key: str, value: Any, *, is_built_in: bool) -> str | None:
    """Which of `_HINTS` an option is, if a recipe spells it otherwise than Python does."""
    is_probes, is_judge = is_built_in and key in _PROBES, is_built_in and key == "judge"
    is_flag_list = isinstance(value, Bare) and value.startswith("[")
    if (is_probes or is_judge) and (
        is_flag_list or (isinstance(value, list) and all(isinstance(v, str) for v in value))
    ):
        return "texts"
    if (is_probes or key.endswith("_dataset")) and isinstance(value, str | dict):
        return "dataset"
    if (is_judge and names_code(value)) or (key.endswith("_fn") and isinstance(value, str)):
        return "function"
    return None


def _declared_types(cls: Any) -> dict[str, Any]:
    try:
        return get_type_hints(cls.__init__)
    except NameError:  # names imported for type checkers only
        return {}
