"""YAML as recipes and flags hold it: loaded safely, within limits, and with unquoted values left as text."""

import re
from pathlib import Path
from typing import Any

import yaml

from ..data.text import read_text
from ..errors import UsageError

# Each counts an alias as all that it stands for, since a few lines of aliases can stand for billions of values.
MOST_BYTES, MOST_VALUES, MOST_LEVELS = 256 * 1024, 10_000, 20

_GUESSED_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "timestamp", "value")}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "seq", "map", "merge")}
_UNSEEN = {"\t": "tab", "\xa0": "no-break space"}


class Bare(str):
    """A value written without quotes, which may stand for a number or a truth value."""


class NotYAML(UsageError):
    """The text breaks YAML's rules, and not merely a limit."""


def read_yaml(path: Path) -> Any:
    return load_yaml(read_text(path, MOST_BYTES), str(path))


def load_yaml(text: str, source: str) -> Any:
    """Refuse repeated keys, and leave unquoted values `Bare`."""
    try:
        return _Loader(text, source).get_single_data()
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, [error.context, error.problem]))
        if re.search(r"undefined alias|the tag '!", cause):  # which it quotes, and which may be a password
            cause = "a text that begins with `*` or `!` needs quotes, and an alias needs its anchor"
        line = error.problem_mark.line if error.problem_mark else 0
        nearby = "".join(text.split("\n")[max(line - 1, 0) : line + 1])
        hints = "".join(f" Replace the {name} with spaces." for unseen, name in _UNSEEN.items() if unseen in nearby)
        if not hints and (space := re.search(r"[:-]\xa0", text)):  # which makes two lines one value, and fails later
            line, cause = text.count("\n", 0, space.start()), "YAML needs a plain space here, not a no-break space"
        raise NotYAML(f"{source}, line {line + 1}: {cause}.{hints}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise NotYAML(f"{source}, line {line}: YAML does not allow the character U+{error.character:04X}.") from error


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._level = self._values = self._characters = 0
        self._deepest = 0  # within the node that is being read
        self._sizes: dict[int, tuple[int, int, int]] = {}  # of each whole node: its values, characters and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, above = self.peek_event(), self._deepest
        values, characters = self._values, self._characters
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if id(node) not in self._sizes:
                mark: Any = event.start_mark
                raise yaml.MarkedYAMLError(problem="the alias is recursive", problem_mark=mark)
            self._count(event, *self._sizes[id(node)])
            return node
        self._deepest = 0
        self._count(event, 1, len(getattr(event, "value", "")), levels=1)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        self._sizes[id(node)] = self._values - values, self._characters - characters, self._deepest - self._level
        self._deepest = max(self._deepest, above)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"`{key.value}` is already set on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag in _GUESSED_TAGS:
            return Bare(node.value) if node.style is None or node.tag not in _PLAIN_TAGS else node.value
        if node.tag not in _PLAIN_TAGS:
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag!r:.80} is not allowed", problem_mark=node.start_mark)
        return super().construct_object(node, deep=True)

    def _count(self, event: Any, values: int, characters: int, levels: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, self._level + levels)
        for count, most, what in (
            (self._deepest, MOST_LEVELS, f"{MOST_LEVELS} levels of nesting"),
            (self._values, MOST_VALUES, f"{MOST_VALUES:,} keys and values"),
            (self._characters, MOST_BYTES, f"{MOST_BYTES // 1024} KiB of text"),
        ):
            if count > most:
                raise UsageError(
                    f"{self._source}, line {event.start_mark.line + 1}: this is past the limit of {what}, in which "
                    "an alias counts as all that it stands for."
                )
