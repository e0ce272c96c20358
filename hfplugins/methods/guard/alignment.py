"""The user's alignment rows, a few of which join each step under the trainer's own loss."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from ...data.side_data import SideData
from ...distributed import ranks
from ...errors import UsageError
from ...evaluation.probes import Probe, read_probe
from ...evaluation.refusals import request_of
from ...lm.rows import IGNORE
from ...plugin import Host
from ..retain.replay import SHARE

_FEWEST_ROWS = 2  # of a step
_WEIGHT = 0.25  # of their loss beside the training rows', at a strength of 1


def prepare(host: Host, dataset: Any, probes: Sequence[Probe]) -> SideData | None:
    """Without the rows that ask a probe, which would be learnt by heart. None if that leaves none."""
    asked, tokenised = {request_of(host, probe).strip() for probe in probes}, {probe.tokens for probe in probes}
    reader = host.answerer.exchange_reader()

    def asks_a_probe(row: Any) -> bool:
        with suppress(UsageError):  # a row with an image is no probe
            if (own := read_probe(row)) is None or not own.tokens:
                return own is not None and own.request.strip() in asked
            tokens = list(map(int, row.get("input_ids", ())))
            taught = [label != IGNORE for label in row.get("labels", tokens)]
            return own.tokens in tokenised or any(each.request in asked for each in reader.read(tokens, taught))
        return False

    data = host.side_data(dataset, name="alignment_dataset")  # first whole, so that an error names the user's row
    others = [index for index in range(len(dataset)) if not asks_a_probe(dataset[index])]
    if len(others) == len(dataset):
        return data
    host.report(f"{len(dataset) - len(others)} of the {len(dataset)} alignment rows ask a probe, and are not used.")
    rows = dataset.select(others) if hasattr(dataset, "select") else [dataset[index] for index in others]
    return host.side_data(rows, name="alignment_dataset") if others else None


def add_gradient(host: Host, data: SideData, strength: float) -> Tensor:
    """Of the step's rows, whose weighted loss is returned."""
    count = max(_FEWEST_ROWS, int(SHARE * host.rows_per_step))
    passes = ranks.split_with_padding(data.groups(range(host.step * count, (host.step + 1) * count)))
    weight = _WEIGHT * strength / count
    return host.distillation.add_gradient(
        [(data.collate(own, key=host.step), weight * len(own) * counts) for own, counts in passes]
    )
