"""The numbers that plugins log between two of the trainer's log lines, and which way they improve."""

from torch import Tensor

from ..distributed import ranks


def lower_is_better(metric: str) -> bool:
    """For a loss, and for the watch's measures of harm."""
    return metric.endswith(("loss", "_drift")) or "/over_refusal" in metric


class Means:
    """Running sums that stay on their device until they are read."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float | Tensor, int]] = {}

    def add(self, key: str, value: float | Tensor) -> None:
        total, count = self._sums.get(key, (0.0, 0))
        self._sums[key] = total + (value.detach().float() if isinstance(value, Tensor) else value), count + 1

    def drain(self) -> dict[str, float]:
        """The mean of each key over all ranks since the last call."""
        merged: dict[str, tuple[float, int]] = {}
        for sums in ranks.gather({key: (float(total), count) for key, (total, count) in self._sums.items()}):
            for key, (total, count) in sums.items():
                before = merged.get(key, (0.0, 0))
                merged[key] = before[0] + total, before[1] + count
        self._sums.clear()
        return {key: total / count for key, (total, count) in merged.items()}
