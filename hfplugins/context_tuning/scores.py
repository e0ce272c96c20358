"""`scores.json`: the tuned context's metrics beside those of its baselines, for `hfplugins report`."""

from pathlib import Path
from typing import Any

from ..checkpoints.checkpoint import write_result
from ..distributed import ranks
from ..evaluation.report.files import is_result

FORMAT_VERSION = 1
SCORES = "scores.json"

Metrics = dict[str, dict[str, float]]  # by `zero_shot`, `icl` and `tuned`


def describe(metrics: Metrics, num_rows: int) -> dict[str, Any]:
    """The content of the file."""
    metric = "macro_f1" if all("macro_f1" in each for each in metrics.values()) else "accuracy"
    return {"format_version": FORMAT_VERSION, "num_rows": num_rows, "metric": metric, **metrics}


class Scores:
    """What a script has evaluated on its latest rows. Every rank must make the same calls."""

    def __init__(self) -> None:
        self._rows: list[Any] = []
        self._metrics: Metrics = {}

    def add(self, args: Any, rows: list[Any], way: str, metrics: dict[str, float], step: int) -> None:
        """`step` is that of the tuned context."""
        self._rows, self._metrics = rows, (self._metrics if rows == self._rows else {}) | {way: metrics}
        self._write(args, {"step": step} if "tuned" in self._metrics else {})

    def forget_tuned(self, args: Any) -> None:
        """Training has outdated that score, and any that an earlier run left in the folder."""
        self._metrics.pop("tuned", None)
        if self._metrics:
            self._write(args, {})
        elif ranks.rank() == 0 and is_result(path := Path(args.output_dir, SCORES)):
            path.unlink()

    def _write(self, args: Any, more: dict[str, int]) -> None:
        path, content = Path(args.output_dir, SCORES), describe(self._metrics, len(self._rows)) | more
        write_result(path, content, writes=ranks.rank() == 0 and (is_result(path) or not path.exists()))
