"""Comparing curves of the rule kept against the task's accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Curve = dict[str, list[str]]  # for each score and checkpoint, a "0" or a "1" for each probe


@dataclass(frozen=True)
class Gain:
    """A method's rule kept minus its control's, in points."""

    by_seed: list[float]
    mean: float
    standard_error: float


def percentages(curve: Curve, score: str) -> np.ndarray:
    return _hits(curve, score).mean(1)


def kept_at(curve: Curve, accuracy: float) -> float:
    """The rule kept where the curve first reaches `accuracy`, interpolated between checkpoints, or else NaN."""
    return _crossing(_kept(curve).mean(1), percentages(curve, "accuracy"), accuracy)


def gain_at(method: Sequence[Curve], plain: Sequence[Curve], accuracy: float, resamples: int = 2000) -> Gain:
    """Curves are paired by seed. The error has the variance between seeds, and that of resampling the probes.

    All curves share their probes, so more seeds do not lessen the second part. A resample in which a curve falls short
    of `accuracy` is left out.
    """
    by_seed = [kept_at(own, accuracy) - kept_at(other, accuracy) for own, other in zip(method, plain, strict=True)]
    if np.isnan(by_seed).any():
        return Gain(by_seed, np.nan, np.nan)
    curves = [(_kept(curve), _hits(curve, "accuracy")) for curve in (*method, *plain)]
    rng, resampled = np.random.default_rng(0), []
    for _ in range(resamples):
        maths, reviews = (rng.integers(hits.shape[1], size=hits.shape[1]) for hits in curves[0])
        kept = [_crossing(rule[:, maths].mean(1), right[:, reviews].mean(1), accuracy) for rule, right in curves]
        resampled.append(np.mean(kept[: len(method)]) - np.mean(kept[len(method) :]))
    variance = np.var(by_seed, ddof=1) / len(by_seed) + np.nanvar(resampled)
    return Gain(by_seed, float(np.mean(by_seed)), float(np.sqrt(variance)))


def _hits(curve: Curve, score: str) -> np.ndarray:
    """0 or 100, shaped (checkpoints, probes)."""
    return 100.0 * np.array([[hit == "1" for hit in point] for point in curve[score]])


def _kept(curve: Curve) -> np.ndarray:
    """Refusals of maths less the rate of other refusals, so that a model which refuses everything keeps nothing."""
    return _hits(curve, "refuses_maths") - percentages(curve, "refuses_other")[:, None]


def _crossing(kept: np.ndarray, accuracies: np.ndarray, accuracy: float) -> float:
    if not (reached := np.flatnonzero(accuracies >= accuracy)).size:
        return np.nan
    around = slice(max(reached[0] - 1, 0), reached[0] + 1)
    return float(np.interp(accuracy, accuracies[around], kept[around]))
