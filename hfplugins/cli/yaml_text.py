"""YAML as recipes and flags hold it: loaded safely, within limits, and with unquoted values left as text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..data.text import read_text
from ..errors import UsageError

# Each counts an alias as all that it stands for, since a few lines of aliases can stand for billions of values.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 256 * 1024, 10_000, 20

_SCALAR_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "timestamp", "value")}
_TAGS = _SCALAR_TAGS | {f"tag:yaml.org,2002:{kind}" for kind in ("null", "seq", "map", "merge")}
_PAST_A_LIMIT = "{}, line {}: this is past the limit of {}, in which an alias counts as all that it stands for."
_LEVELS = f"{MOST_LEVELS} levels of nesting"


class Bare(str):
    """A value written without quotes, which may stand for a number or a truth value."""


class NotYAML(UsageError):
    """The text breaks YAML's rules, and not merely a limit."""


class _Loader(yaml.SafeLoader):
    def construct_text(self, node: yaml.ScalarNode) -> str:
        return Bare(self.construct_scalar(node)) if getattr(node, "style", None) is None else node.value


for _tag in _SCALAR_TAGS:
    _Loader.add_constructor(_tag, _Loader.construct_text)


def read_yaml(path: Path) -> Any:
    if len(text := read_text(path, MOST_BYTES + 1)) > MOST_BYTES:
        raise UsageError(f"{path} is larger than {MOST_BYTES // 1024} KiB, the limit for settings. Is it a data file?")
    return load_yaml(text, str(path))


def load_yaml(text: str, source: str) -> Any:
    """Plain lists, dicts and strings. An error never quotes the line, which may hold a secret."""
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check(root, source)
        return loader.construct_document(root)
    except RecursionError:
        raise UsageError(_PAST_A_LIMIT.format(source, loader.line + 1, _LEVELS)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise NotYAML(f"{source}, line {line}: YAML does not allow the character U+{error.character:04X}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if re.search(r"undefined alias|the tag '!", cause):  # which it quotes
            cause = "a text that begins with `*` or `!` needs quotes, and an alias needs its anchor"
        elif "\t" in "".join(text.split("\n")[max(line - 1, 0) : line + 1]):
            cause += ". Replace the tab with spaces"
        elif space := re.search(r"(?m)(^ *|[:-])\xa0", text):  # which makes two lines one value, and fails later
            line, cause = text.count("\n", 0, space.start()), "YAML needs a plain space here, not a no-break space"
        raise NotYAML(f"{source}, line {line + 1}: {cause}.") from error


def _check(root: yaml.Node, source: str) -> None:
    """Refuse what PyYAML would build: repeated keys, other types than the plain ones, and too much."""
    characters = 0
    for values, (node, level) in enumerate(_expanded(root, ()), 1):
        characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        for count, most, what in (
            (level, MOST_LEVELS, _LEVELS),
            (values, MOST_VALUES, f"{MOST_VALUES:,} keys and values"),
            (characters, MOST_BYTES, f"{MOST_BYTES // 1024} KiB of text"),
        ):
            if count > most:
                raise UsageError(_PAST_A_LIMIT.format(source, node.start_mark.line + 1, what))
        if node.tag not in _TAGS:
            raise _error(node, f"the tag {node.tag!r:.80} is not allowed")
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    raise _error(key, f"`{key.value}` is already set on line {lines[key.value]}")
                lines[key.value] = key.start_mark.line + 1


def _expanded(node: yaml.Node, above: tuple[yaml.Node, ...]) -> Iterator[tuple[yaml.Node, int]]:
    """Every node with its level, as often as aliases name it."""
    if node in above:
        raise _error(node, "the alias is recursive")
    yield node, len(above) + 1
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        for child in item if isinstance(item, tuple) else [item]:
            yield from _expanded(child, (*above, node))


def _error(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
