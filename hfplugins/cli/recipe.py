"""A recipe file with its flags laid over it. Nothing heavy is imported here, so `env` can take effect first."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .values import convert
from .yaml_text import MOST_BYTES, Bare, load_yaml, read_yaml

_PLUGIN_FLAG = "plugins."


@dataclass(frozen=True)
class Recipe:
    """What the user wrote, not yet checked against a trainer."""

    path: Path
    flags: tuple[str, ...]
    trainer: str
    env: dict[str, str]
    plugins: list[dict[str, Any]]
    plugin_flags: dict[str, Any]  # by `plugin.option`
    settings: dict[str, Any]  # from the file
    setting_flags: dict[str, Any]
    encoding: str | None = None  # `dataset_encoding`
    only_checked: bool = False  # then its launcher keys say how it would be launched, and nothing is started


def read_recipe(path: str | os.PathLike[str], flags: Sequence[str] = (), *, only_checked: bool = False) -> Recipe:
    path = Path(path)
    settings, overrides = _read_file(path), {key: flag_value(words) for key, words in parse_flags(flags).items()}

    def take(key: str, default: Any) -> Any:
        value = overrides.pop(key, settings.pop(key, None))
        return default if value is None else value

    plugin_flags = {key.removeprefix(_PLUGIN_FLAG): v for key, v in overrides.items() if key.startswith(_PLUGIN_FLAG)}
    trainer = convert("trainer", take("trainer", "sft"), str)
    env, plugins = _env(take("env", {})), _plugins(take("plugins", []))
    encoding = convert("dataset_encoding", take("dataset_encoding", None), str | None)
    setting_flags = {key: value for key, value in overrides.items() if not key.startswith(_PLUGIN_FLAG)}
    return Recipe(
        path, tuple(flags), trainer, env, plugins, plugin_flags, settings, setting_flags, encoding, only_checked
    )


def read_plugins(path: str | os.PathLike[str]) -> Recipe:
    """A file with a `plugins` key, whatever else it holds, or with that key's list alone."""
    content = read_yaml(Path(path))
    return plugins_in(content if isinstance(content, dict) else {"plugins": content}, Path(path))


def plugins_in(content: dict[str, Any], path: Path, key: str = "plugins") -> Recipe:
    if not content.get(key):
        raise UsageError(f"{path} lists no plugins. It needs lines such as:\n  {key}:\n    - name: vaccine")
    encoding = convert("dataset_encoding", content.get("dataset_encoding"), str | None)
    return Recipe(path, (), "sft", {}, _plugins(content[key], key), {}, {}, {}, encoding)


def _read_file(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict) or not content:
        found = "is not a YAML mapping" if content else "is empty"
        raise UsageError(f"{path} {found}. A recipe has lines such as `model_name_or_path: NAME`.")
    return {str(key): value for key, value in content.items()}


def parse_flags(flags: Sequence[str]) -> dict[str, list[str]]:
    """The words after each flag. Which flags exist is checked later, as the recipe's trainer and plugins decide it."""
    if sum(len(flag) + 1 for flag in flags) > MOST_BYTES:
        raise UsageError(f"The flags are longer than {MOST_BYTES // 1024} KiB, the limit for settings.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser._negative_number_matcher = re.compile(r"-[^-a-zA-Z]")  # its own takes `-1e-5` for a flag
    for name in dict.fromkeys(flag.partition("=")[0] for flag in flags if re.match("--[^=]", flag)):
        parser.add_argument(name, dest=name[2:].replace("-", "_"), nargs="*")
    found, others = parser.parse_known_args(flags)
    if others:
        may_be_secret = ["", *flags][flags.index(others[0])].startswith("--")  # as the value of the flag before it
        shown = others[0][:2] + "..." if may_be_secret else others[0].partition("=")[0]
        raise UsageError(f"Unexpected `{shown}`. After the recipe come flags such as `--learning_rate 1e-4`.")
    return vars(found)


def flag_value(words: list[str]) -> Any:
    """True for a flag alone, and a list for several words."""
    if len(words) > 1:
        return [Bare(word) for word in words]
    return True if not words else None if words == ["null"] else Bare(words[0])


def _env(value: Any) -> dict[str, str]:
    value = load_yaml(value, "`env`") if isinstance(value, str) else value
    if not isinstance(value, dict) or not all(isinstance(name, str) and name and "=" not in name for name in value):
        raise UsageError("`env` must map the names of environment variables to their values.")
    if nested := [name for name, text in value.items() if not isinstance(text, str | None)]:
        raise UsageError(f"`env.{nested[0]}` must be text. Put its value in quotes.")
    return {str(name): convert(f"env.{name}", text, str | None) or "" for name, text in value.items()}


def _plugins(value: Any, key: str = "plugins") -> list[dict[str, Any]]:
    value = load_yaml(value, f"`{key}`") if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in value):
        raise UsageError(
            f"`{key}` must be a list whose entries each have a `name`, as in:\n"
            f"  {key}:\n    - name: vaccine\n      rho: 2.0"
        )
    return value
