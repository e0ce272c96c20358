"""TRL's `datasets:` mixture, with local files read as any others are. TRL's own function loads each part itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from datasets import Dataset, ReadInstruction, concatenate_datasets
from trl import DatasetMixtureConfig
from trl.scripts.utils import DatasetConfig

from ..errors import UsageError, check_number
from ..messages import explained, listed
from .columns import FORMAT_COLUMNS, Columns
from .sources import LOAD_ERRORS, Rows, load, read_local, renamed, split_of


@dataclass
class Part(DatasetConfig):
    columns: list[str] | dict[str, str] | None = None  # those to keep, as in TRL, or a mapping


@dataclass
class Mixture(DatasetMixtureConfig):
    datasets: list[Part] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.datasets = [Part(**part) if isinstance(part, dict) else part for part in self.datasets]


def read_mixture(mixture: Mixture, named: tuple[str, ...], encoding: str | None = None) -> Rows:
    parts = [_read_part(part, mixture.streaming, named, encoding) for part in mixture.datasets]
    formats = [sorted(set(FORMAT_COLUMNS) & set(rows.column_names)) for rows in parts if rows.column_names]
    if other := [each for each in formats if each != formats[0]]:
        raise UsageError(
            f"One of `datasets` has {listed(formats[0]) or 'none'} of the columns that trainers read, and another "
            f"has {listed(other[0]) or 'none'}. All rows need one format: choose or map them with `columns`."
        )
    if fractions := [check_number("fraction", p.fraction) for p in mixture.datasets if p.fraction is not None]:
        if len(fractions) < len(parts) or mixture.streaming or not any(fractions):
            raise UsageError("`fraction` must be set for all of `datasets` or none, not be all 0, and not be streamed.")
        weights = [fraction / sum(fractions) for fraction in fractions]
        total = min(len(rows) / weight for rows, weight in zip(parts, weights, strict=True) if weight)
        parts = [rows.select(range(round(weight * total))) for rows, weight in zip(parts, weights, strict=True)]
    with explained("The `datasets` cannot be joined", *LOAD_ERRORS):
        return concatenate_datasets(parts)


def _read_part(part: Part, streaming: bool, named: tuple[str, ...], encoding: str | None) -> Rows:
    kept = part.columns if isinstance(part.columns, list) else []
    columns = Columns(part.columns if isinstance(part.columns, dict) else {}, (*named, *kept))
    options = {"name": part.name, "data_dir": part.data_dir, "data_files": part.data_files}
    source = str(part.data_files or part.path)
    if (splits := read_local(part.path, columns, streaming, encoding, **options)) is None:
        rows = renamed(source, load(part.path, split=part.split, streaming=streaming, **options), columns)
    else:
        rows = _sliced(splits, part.split, source)
        rows = rows.to_iterable_dataset() if streaming else rows
    with explained(f"The `columns` of {source}", ValueError):
        return rows.select_columns(kept) if kept else rows


def _sliced(splits: Mapping[str, Dataset], split: str, source: str) -> Dataset:
    """`split` may be written as `train[:10%]+test`."""
    if split.isidentifier():
        return concatenate_datasets(list(splits.values())) if split == "all" else split_of(splits, split, source)
    with explained(f"The `split` of {source}", ValueError):
        named = [part.partition("[")[0].strip() for part in split.split("+")]
        lengths = {name: len(split_of(splits, name, source)) for name in named}
        spans = ReadInstruction.from_spec(split).to_absolute(lengths)
        return concatenate_datasets([splits[span.splitname].select(range(span.from_, span.to)) for span in spans])
