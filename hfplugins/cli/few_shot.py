"""Few-shot tasks from one file of examples, or from a folder in MetaICL's layout."""

import math
import random
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..context_tuning.rows import read_rows
from ..core.errors import UsageError, check_count, check_number
from .data import read_dataset
from .messages import suggest

Rows = list[dict[str, Any]]

_METAICL = re.compile(r"(?P<task>.+)_(?P<shots>\d+)_(?P<split>\d+)_train\.jsonl")
_USUAL_SHOTS = 16


@dataclass
class Selection:
    """A recipe's keys for its data."""

    dataset_name: str | None = None
    tasks: list[str] | None = None
    splits: list[int] | None = None
    num_demonstrations: int | None = None
    scored_share: float = 1.0


@dataclass(frozen=True)
class FewShot:
    task: str
    split: int
    demonstrations: Rows
    test: dict[int, dict[str, Any]]  # by their numbers in the file


def read_tasks(chosen: Selection, seed: int) -> list[FewShot]:
    if chosen.num_demonstrations is not None:
        check_count("num_demonstrations", chosen.num_demonstrations)
    if not 0 < check_number("scored_share", chosen.scored_share) <= 1:
        raise UsageError(f"`scored_share` must be above 0 and at most 1; got {chosen.scored_share}.")
    path = Path(str(chosen.dataset_name)).expanduser()
    if path.is_dir():
        return _from_folder(path, chosen)
    if chosen.tasks:
        raise UsageError(f"`tasks` chooses among a folder's tasks, and {path} is a single one. Remove it.")
    rows = _read(path)
    return [_from_rows(path, rows, split, chosen) for split in dict.fromkeys(chosen.splits or [seed])]


def _from_rows(path: Path, rows: Rows, split: int, chosen: Selection) -> FewShot:
    """The split seeds the draw of the demonstrations, and all other rows are test rows."""
    count = chosen.num_demonstrations or min(_USUAL_SHOTS, max(2, len(rows) // 2), len(rows))
    _require_rows(path, rows, count)
    order = random.Random(split).sample(range(len(rows)), len(rows))
    test = _scored({index: rows[index] for index in sorted(order[count:])}, chosen.scored_share)
    return FewShot(path.stem, split, [rows[index] for index in order[:count]], test)


def _from_folder(folder: Path, chosen: Selection) -> list[FewShot]:
    files: dict[str, dict[int, dict[int, Path]]] = defaultdict(lambda: defaultdict(dict))
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if name := _METAICL.fullmatch(path.name):
            files[name["task"]][int(name["split"])][int(name["shots"])] = path
    if not files:
        raise UsageError(f"{folder} has no files like TASK/TASK_16_13_train.jsonl. Name such a folder, or one file.")
    found = []
    for task in dict.fromkeys(chosen.tasks or files):
        if task not in files:
            raise UsageError(f"{folder} has no task `{task}`.{suggest(task, files)}")
        for split in dict.fromkeys(chosen.splits or sorted(files[task])):
            if split not in files[task]:
                raise UsageError(f"The task `{task}` has no split {split}; it has {sorted(files[task])}.")
            sizes, wanted = files[task][split], chosen.num_demonstrations
            train = sizes[min((n for n in sizes if n >= (wanted or _USUAL_SHOTS)), default=max(sizes))]
            rows, test = _read(train), _read(train.with_name(train.name.removesuffix("train.jsonl") + "test.jsonl"))
            _require_rows(train, rows, wanted or 1)
            found.append(FewShot(task, split, rows[:wanted], _scored(dict(enumerate(test)), chosen.scored_share)))
    return found


def _read(path: Path) -> Rows:
    rows = read_dataset(str(path)).to_list()
    read_rows(str(path), rows, labelled=True)  # so that an error has the row's number in the file
    return rows


def _require_rows(path: Path, rows: Rows, count: int) -> None:
    if len(rows) < count:
        raise UsageError(f"`num_demonstrations` is {count}, and {path} has only {len(rows)} rows.")


def _scored(rows: dict[int, dict[str, Any]], share: float) -> dict[int, dict[str, Any]]:
    """A sample, as a file may be sorted by its outputs. It is the same for every seed and split of a test file."""
    count = math.ceil(round(share * len(rows), 6))
    return {index: rows[index] for index in sorted(random.Random(0).sample(list(rows), count))}
