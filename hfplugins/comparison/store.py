"""One model's answers on disk, written as they come, so that neither a sweep nor an interruption repeats them."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from xxhash import xxh3_128

from ..distributed import ranks

FORMAT_VERSION = 1  # a line of any other is passed over, and its prompt answered again

Done = Callable[[int, Any], None]  # takes an index and its value


def digest(value: object) -> str:
    return xxh3_128(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class Store:
    """JSON values by key, in a file of lines."""

    def __init__(self, path: Path) -> None:
        self.path, self._values = path, dict[str, Any]()
        with suppress(OSError):
            for text in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):
                    if (line := json.loads(text))["format_version"] == FORMAT_VERSION:
                        self._values[line["key"]] = line["value"]
        self._values = ranks.merge(self._values)  # they may have disks of their own

    def values(self, inputs: Sequence[Any], compute: Callable[[list[Any], Done], None], title: str) -> list[Any]:
        """The value of each of `inputs`, which are JSON. The ranks share the new ones, and every rank must call."""
        keys = list(map(digest, inputs))
        new = {key: each for key, each in zip(keys, inputs, strict=True) if key not in self._values}
        own, found = list(ranks.split(list(new))), dict[str, Any]()

        def done(index: int, value: Any) -> None:
            found[own[index]] = value
            self._append({"format_version": FORMAT_VERSION, "key": own[index], "value": value})
            bar.update()

        is_quiet = ranks.rank() > 0 or not own
        with ranks.failing_together(), tqdm(desc=title, total=len(own), disable=is_quiet or None, leave=False) as bar:
            if own:
                compute([new[key] for key in own], done)
        self._values |= ranks.merge(found)
        return [self._values[key] for key in keys]

    def _append(self, line: dict[str, Any]) -> None:
        with suppress(OSError):  # a full or read-only disk only costs a later comparison its time
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:  # one write, as other processes add to the file too
                file.write(f"\n{json.dumps(line)}".encode())  # a line that a crash cut short does not spoil the next
