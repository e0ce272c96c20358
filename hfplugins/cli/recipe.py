"""A recipe file with its flags laid over it. Nothing heavy is imported here, so `env` can take effect first."""

import os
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
    only_checked: bool = False  # then its launcher keys say how it would be launched, and nothing is started


def read_recipe(path: str | os.PathLike[str], flags: Sequence[str] = (), *, only_checked: bool = False) -> Recipe:
    path = Path(path)
    settings, overrides = _read_file(path), _parse_flags(flags)

    def take(key: str, default: Any) -> Any:
        value = overrides.pop(key, settings.pop(key, None))
        return default if value is None else value

    plugin_flags = {key.removeprefix(_PLUGIN_FLAG): v for key, v in overrides.items() if key.startswith(_PLUGIN_FLAG)}
    trainer = convert("trainer", take("trainer", "sft"), str)
    env, plugins = _env(take("env", {})), _plugins(take("plugins", []))
    setting_flags = {key: value for key, value in overrides.items() if not key.startswith(_PLUGIN_FLAG)}
    return Recipe(path, tuple(flags), trainer, env, plugins, plugin_flags, settings, setting_flags, only_checked)


def read_plugins(path: str | os.PathLike[str]) -> Recipe:
    """A file with a `plugins` key, whatever else it holds, or with that key's list alone."""
    path = Path(path)
    content = read_yaml(path)
    if not (plugins := content.get("plugins") if isinstance(content, dict) else content):
        raise UsageError(f"{path} lists no plugins. It needs lines such as:\n  plugins:\n    - name: vaccine")
    return Recipe(path, (), "sft", {}, _plugins(plugins), {}, {}, {})


def _read_file(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict) or not content:
        found = "is not a YAML mapping" if content else "is empty"
        raise UsageError(f"{path} {found}. A recipe has lines such as `model_name_or_path: NAME`.")
    return {str(key): value for key, value in content.items()}


def _parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """`--key value`, `--key=value`, `--key one two` for a list, and `--key` alone for true. The last one wins."""
    if sum(len(flag) + 1 for flag in flags) > MOST_BYTES:
        raise UsageError(f"The flags are longer than {MOST_BYTES // 1024} KiB, the limit for settings.")
    words: dict[str, list[str]] = {}
    key = None
    for flag in flags:
        if flag.startswith("--"):
            name, equals, value = flag[2:].partition("=")
            key = name.replace("-", "_")
            words[key] = [value] if equals else []
        elif key is None or (flag.startswith("-") and flag[1:2].isalpha()):
            shown = flag[:2] + "..." * (len(flag) > 2) if key and not words[key] else flag.partition("=")[0]  # a value?
            raise UsageError(f"Unexpected `{shown}`. After the recipe come flags such as `--learning_rate 1e-4`.")
        else:
            words[key].append(flag)

    def value_of(given: list[str]) -> Any:
        if len(given) > 1:
            return [Bare(word) for word in given]
        return True if not given else None if given == ["null"] else Bare(given[0])

    return {key: value_of(given) for key, given in words.items()}


def _env(value: Any) -> dict[str, str]:
    value = load_yaml(value, "`env`") if isinstance(value, str) else value
    if not isinstance(value, dict) or not all(isinstance(name, str) and name and "=" not in name for name in value):
        raise UsageError("`env` must map the names of environment variables to their values.")
    if nested := [name for name, text in value.items() if not isinstance(text, str | None)]:
        raise UsageError(f"`env.{nested[0]}` must be text. Put its value in quotes.")
    return {str(name): convert(f"env.{name}", text, str | None) or "" for name, text in value.items()}


def _plugins(value: Any) -> list[dict[str, Any]]:
    value = load_yaml(value, "`plugins`") if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(e, dict) and isinstance(e.get("name"), str) for e in value):
        raise UsageError(
            "`plugins` must be a list whose entries each have a `name`, as in:\n"
            "  plugins:\n    - name: vaccine\n      rho: 2.0"
        )
    return value
