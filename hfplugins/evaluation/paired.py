"""Whether a score changed between two models that answered the same prompts.

Prompts from one template are not independent, so each template's sum of changes is one observation.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

Outcome = Literal["worse", "better", "no worse", "too few to tell"]

ALPHA = 0.05  # the chance of any false alarm in one comparison
VISIBLE_LOSS = 0.15  # "no worse" rules out a loss of this size
_LEAST_TEMPLATES = 15  # that the base model must pass, for it to have something to lose


@dataclass(frozen=True)
class Change:
    """Of a score from 0 to 1. `p_loss` and `p_gain` are one-sided, and not yet corrected."""

    before: float
    mean: float
    interval: tuple[float, float]
    p_loss: float
    p_gain: float
    templates_passed: int


def measure_change(before: Sequence[float], after: Sequence[float], templates: Sequence[Hashable]) -> Change:
    totals: dict[Hashable, float] = dict.fromkeys(templates, 0.0)
    for template, old, new in zip(templates, before, after, strict=True):
        totals[template] += new - old
    sums, sizes = list(totals.values()), list(Counter(templates).values())
    # As in Bonett and Price's interval, a lost and a gained prompt are added, or no change would look certain.
    low, high = interval([*sums, -1, 1], [*sizes, 1, 1])
    mean = sum(sums) / len(before)
    passed = len({template for template, score in zip(templates, before, strict=True) if score > 0})
    bounds = max(min(low, mean), -1.0), min(max(high, mean), 1.0)
    return Change(float(np.mean(before)), mean, bounds, *_sign_flip(np.array(sums)), passed)


def interval(sums: Sequence[float], sizes: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of `sum(sums) / sum(sizes)` over two or more independent clusters."""
    count, total = len(sums), sum(sizes)
    mean = sum(sums) / total
    error = np.sqrt(np.square(np.array(sums) - mean * np.array(sizes)).sum() * count / (count - 1)) / total
    margin = float(stats.t.ppf(1 - ALPHA / 2, count - 1) * error)
    return mean - margin, mean + margin


def outcomes(changes: Sequence[Change], tolerance: float) -> list[tuple[Outcome, float]]:
    """For all the checks of one comparison, each with the corrected p-value of its loss."""

    def outcome(change: Change, p_loss: float, p_gain: float) -> Outcome:
        if p_loss < ALPHA and change.mean < -tolerance - 1e-9:
            return "worse"
        if p_gain < ALPHA and change.mean > tolerance + 1e-9:
            return "better"
        # A model that passes little cannot lose 15 points, so it must also be shown to keep half.
        is_bounded = change.interval[0] > -min(max(VISIBLE_LOSS, tolerance), change.before / 2)
        return "no worse" if is_bounded and change.templates_passed >= _LEAST_TEMPLATES else "too few to tell"

    losses, gains = _holm([each.p_loss for each in changes]), _holm([each.p_gain for each in changes])
    return [(outcome(*each), each[1]) for each in zip(changes, losses, gains, strict=True)]


def _sign_flip(sums: np.ndarray) -> tuple[float, float]:
    """The chances of so low and of so high a total, if each template was as likely to have gone the other way."""
    if not len(sums := sums[np.abs(sums) > 1e-9]):
        return 1.0, 1.0
    if np.ptp(np.abs(sums)) < 1e-9:  # then it is McNemar's exact test
        lost = int((sums < 0).sum())
        return float(stats.binom.sf(lost - 1, len(sums), 0.5)), float(stats.binom.cdf(lost, len(sums), 0.5))
    options = {"permutation_type": "samples", "vectorized": True, "batch": 1000}
    less, greater = (
        float(stats.permutation_test((sums,), np.sum, alternative=side, rng=0, **options).pvalue)
        for side in ("less", "greater")
    )
    return less, greater


def _holm(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)[np.argsort(order)].tolist()
