"""Accuracy and macro-F1."""

from collections.abc import Sequence
from statistics import fmean

from .rows import Row, shared_options


def scores_of(rows: Sequence[Row], predictions: Sequence[str]) -> dict[str, float]:
    """Macro-F1 is over the classes that occur as outputs, and only where all rows have the same options."""
    truths = [str(row.output) for row in rows]
    right = [truth for truth, prediction in zip(truths, predictions, strict=True) if truth == prediction]
    scores = {"accuracy": len(right) / len(rows)}
    if shared_options(rows):
        classes = dict.fromkeys(truths)
        scores["macro_f1"] = fmean(2 * right.count(c) / (truths.count(c) + predictions.count(c)) for c in classes)
    return scores
