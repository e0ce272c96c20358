"""What follows from a check: stronger or weaker replay, and whether that has been tried for long enough."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Check = dict[str, Any]  # its step, its rates, whether it `passed` and was `kept`, and the strengths after it

# Rows that decline hold the refusal rate up, and invented ones hold over-refusal down.
STRENGTHS = {"refusal_rate": "strength", "over_refusal": "general_strength"}
WEAKEST, _STRONGEST = 1.0, 16.0
_WARY_CHECKS = 3  # after a failure, at which no strength falls


def last_good(checks: Sequence[Check]) -> Check:
    return next(check for check in reversed(checks) if check["passed"])


def next_strengths(checks: Sequence[Check], rates: Mapping[str, float], failing: Collection[str]) -> dict[str, float]:
    def factor(rate: str) -> float:
        if rate in failing:
            return 4
        if _is_worse(rate, rates, _present(checks)):
            return 2
        is_wary = not all(check["passed"] for check in checks[-_WARY_CHECKS:])
        return 1 if is_wary or _is_worse(rate, rates, checks[0]) else 0.5

    return {key: min(max(checks[-1][key] * factor(rate), WEAKEST), _STRONGEST) for rate, key in STRENGTHS.items()}


def may_recover(checks: Sequence[Check], rates: Mapping[str, float], failing: Collection[str]) -> bool:
    """Whether each failing rate is on the mend, or has yet to be met with a stronger replay."""
    present = _present(checks)
    return all(
        _is_worse(rate, present, rates) or (present["passed"] and checks[-1][STRENGTHS[rate]] < _STRONGEST)
        for rate in failing
    )


def _present(checks: Sequence[Check]) -> Check:
    """That of the weights from which training last went on."""
    return checks[-1] if checks[-1]["kept"] else last_good(checks)


def _is_worse(rate: str, these: Mapping[str, float], those: Mapping[str, float]) -> bool:
    return these[rate] < those[rate] if rate == "refusal_rate" else these[rate] > those[rate]
