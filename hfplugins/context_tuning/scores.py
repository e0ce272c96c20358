"""Accuracy and macro-F1."""

from collections.abc import Sequence
from statistics import fmean

from ..errors import UsageError
from .rows import Row, shared_options


def scores_of(rows: Sequence[Row], predictions: Sequence[str | None]) -> dict[str, float]:
    """Macro-F1 is over the classes that occur as outputs, and only where all rows have the same options."""
    truths = [str(row.output) for row in rows]
    right = [truth for truth, prediction in zip(truths, predictions, strict=True) if truth == prediction]
    if (unanswered := sum(prediction is None for prediction in predictions)) == len(rows):
        raise UsageError("The model was still reasoning when it had to stop, so no answer began. Give rows `options`.")
    scores = {"accuracy": len(right) / (len(rows) - unanswered)} | ({"unanswered": unanswered} if unanswered else {})
    if shared_options(rows):
        classes = dict.fromkeys(truths)
        scores["macro_f1"] = fmean(2 * right.count(c) / (truths.count(c) + predictions.count(c)) for c in classes)
    return scores
