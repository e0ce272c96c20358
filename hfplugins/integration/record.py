"""What is kept about a plugin on its behalf, for its checkpoints and for `hfplugins check`."""

from dataclasses import dataclass, field
from typing import Any

from ..data.side_data import Batch, check_unchanged, digest_of
from ..distributed.weights import Shards


@dataclass
class PluginRecord:
    snapshots: dict[str, Shards]
    tables: dict[str, Shards] = field(default_factory=dict)  # other tensors to keep, which are the same on all ranks
    examples: dict[str, Batch] = field(default_factory=dict)  # the first row of each dataset, by name
    digests: dict[str, list[str]] = field(default_factory=dict)  # of the side data that `setup` prepared, by name
    is_set_up: bool = False

    def add_side_data(self, name: str, dataset: Any, max_rows: int | None, example: Batch) -> None:
        self.examples.setdefault(name, example)
        if not self.is_set_up:  # later rows may be made as the run goes
            self.digests.setdefault(name, []).append(digest_of(dataset, max_rows))

    def finish_setup(self, saved_digests: dict[str, list[str]]) -> None:
        """Refuse side data that is not the checkpoint's. A resumed `setup` may prepare only some of it."""
        for name, saved in saved_digests.items():
            for digest in self.digests.get(name, ()):
                check_unchanged(name, digest if digest in saved else saved[0], digest)
        self.digests, self.is_set_up = self.digests | saved_digests, True
