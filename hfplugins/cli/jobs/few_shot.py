"""Few-shot tasks from one dataset, or from a folder in MetaICL's layout."""

import math
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from datasets import Dataset

from ...context_tuning.config import ContextTuningConfig
from ...data.columns import Columns, check_columns
from ...data.files import read_files
from ...data.splits import read_with_train
from ...data.task_rows import Row, formats_of, inferred_classes, read_rows
from ...distributed import ranks
from ...errors import UsageError, check_count, check_number
from ...messages import listed, suggest

_METAICL = re.compile(r"(?P<task>.+)_(?P<shots>\d+)_(?P<split>\d+)_train\.jsonl")
_USUAL_SHOTS = 16

_Files = dict[str, dict[int, dict[int, Path]]]  # training files by task, split and number of demonstrations


@dataclass
class Selection:
    """A recipe's keys for its data."""

    dataset_name: str | None = None
    dataset_columns: dict[str, str] = field(default_factory=dict)
    tasks: list[str] | None = None
    splits: list[int] | None = None
    num_demonstrations: int | None = None
    scored_share: float = 1.0


@dataclass(frozen=True)
class FewShot:
    task: str
    split: int
    demonstrations: list[Row]
    test: list[Row]
    classes: tuple[str, ...] = ()  # inferred from all the training rows, of which the demonstrations may show too few


def read_tasks(chosen: Selection, args: ContextTuningConfig, encoding: str | None) -> list[FewShot]:
    if chosen.num_demonstrations is not None:
        check_count("num_demonstrations", chosen.num_demonstrations)
    if not 0 < check_number("scored_share", chosen.scored_share) <= 1:
        raise UsageError(f"`scored_share` must be above 0 and at most 1; got {chosen.scored_share}.")
    source, needed = str(chosen.dataset_name), (args.input_column, args.output_column)
    columns = Columns(chosen.dataset_columns, needed, (args.options_column,))

    def checked(name: str, rows: Dataset) -> list[Row]:
        check_columns(name, rows.column_names, "Context Tuning", formats_of(args))
        return read_rows(name, rows, args, labelled=True)

    if files := _metaicl_files(path := Path(source).expanduser()):
        return _from_folder(path, files, chosen, lambda file: checked(str(file), read_files([file], columns, encoding)))
    if chosen.tasks:
        raise UsageError(f"`tasks` chooses among files like TASK/TASK_16_13_train.jsonl, and {source} has none.")
    found = read_with_train(source, None, columns, encoding)
    train = checked(source, found["train"])
    test = checked(f"{source}, test", found["test"]) if "test" in found else None
    tasks = (_drawn(path, train, test, split, chosen) for split in dict.fromkeys(chosen.splits or [args.seed]))
    return [replace(task, classes=inferred_classes(train, args)) for task in tasks]


def _drawn(path: Path, rows: list[Row], test: list[Row] | None, split: int, chosen: Selection) -> FewShot:
    """The split seeds the draw of the demonstrations. Without test rows, the other rows serve."""
    count = chosen.num_demonstrations or min(_USUAL_SHOTS, len(rows), max(2, len(rows) // (1 if test else 2)))
    _require_rows(path, rows, count)
    demonstrations = random.Random(split).sample(rows, len(rows))[:count]
    if test is None:
        shown = {row.input.casefold() for row in demonstrations}
        test = [row for row in rows if row.input.casefold() not in shown]
        if repeats := len(rows) - count - len(test):
            ranks.report(f"Split {split}: {repeats} rows repeat the input of a demonstration, and are not scored.")
    return FewShot(path.resolve().stem, split, demonstrations, _scored(test, chosen.scored_share))


def _metaicl_files(folder: Path) -> _Files:
    files: _Files = defaultdict(lambda: defaultdict(dict))
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        if name := _METAICL.fullmatch(path.name):
            files[name["task"]][int(name["split"])][int(name["shots"])] = path
    return files


def _from_folder(folder: Path, files: _Files, chosen: Selection, read: Callable[[Path], list[Row]]) -> list[FewShot]:
    others = [path.name for path in folder.glob("[!.]*/") if not any(map(_METAICL.match, os.listdir(path)))]
    if others and not chosen.tasks:
        ranks.report(f"In {folder}, {listed(others)} hold no files like TASK_16_13_train.jsonl, and are left out.")
    found = []
    for task in dict.fromkeys(chosen.tasks or files):
        if task not in files:
            raise UsageError(f"{folder} has no task `{task}`.{suggest(task, files)}")
        for split in dict.fromkeys(chosen.splits or sorted(files[task])):
            if split not in files[task]:
                raise UsageError(f"The task `{task}` has no split {split}; it has {sorted(files[task])}.")
            sizes, wanted = files[task][split], chosen.num_demonstrations
            train = sizes[min((n for n in sizes if n >= (wanted or _USUAL_SHOTS)), default=max(sizes))]
            rows, test = read(train), read(train.with_name(train.name.removesuffix("train.jsonl") + "test.jsonl"))
            _require_rows(train, rows, wanted or 1)
            found.append(FewShot(task, split, rows[:wanted], _scored(test, chosen.scored_share)))
    return found


def _require_rows(path: Path, rows: list[Row], count: int) -> None:
    if len(rows) < count:
        raise UsageError(f"`num_demonstrations` is {count}, and {path} has only {len(rows)} rows.")


def _scored(rows: list[Row], share: float) -> list[Row]:
    """A sample, as a file may be sorted by its outputs. It is the same for every seed and split of a test file."""
    count = math.ceil(round(share * len(rows), 6))
    return sorted(random.Random(0).sample(rows, count), key=lambda row: row.number)
