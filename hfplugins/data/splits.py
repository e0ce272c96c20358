"""Training, validation and test rows from a dataset that may lack the last two."""

import random
from collections import defaultdict
from collections.abc import Mapping

from datasets import Dataset

from ..errors import UsageError, check_number
from ..messages import listed
from .columns import Columns
from .sources import read_splits

_ALIASES = {"validation": ("validation", "dev", "val"), "test": ("test",)}


def read_with_train(source: str, config: str | None, columns: Columns, encoding: str | None) -> Mapping[str, Dataset]:
    if "train" not in (found := read_splits(source, config, columns, encoding=encoding)):
        raise UsageError(f"{source} has no split `train`; it has {listed(found)}.")
    return found


def held_out(found: Mapping[str, Dataset], column: str, shares: Mapping[str, float], seed: int) -> dict[str, Dataset]:
    """A missing split gets its share of the training rows, or is left out. Rows with one `column` stay together."""
    rows, alike = found["train"], defaultdict(list)
    for index, value in enumerate(rows[column]):
        alike[" ".join(str(value).lower().split())].append(index)
    groups = random.Random(seed).sample(list(alike.values()), len(alike))
    splits = {}
    for name, aliases in _ALIASES.items():
        if own := next((alias for alias in aliases if alias in found), None):
            splits[name] = found[own]
        elif name in shares:
            count = round(len(alike) * check_number(f"{name}_share", shares[name], below=1))
            splits[name], groups = rows.select([index for group in groups[:count] for index in group]), groups[count:]
    return {"train": rows.select(sorted(index for group in groups for index in group)), **splits}
