"""What became of each step of a guarded run, and what each check found."""

from dataclasses import dataclass, field
from typing import Any

Span = list[int]  # its first and last step, counted from 1


@dataclass
class Ledger:
    """Every field is a JSON value."""

    checks: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[Span] = field(default_factory=list)  # whose training rows gave way to alignment rows
    rolled_back: list[Span] = field(default_factory=list)  # which trained on training rows, and were undone
    unchecked: list[Span] = field(default_factory=list)  # which have trained on training rows since the last check
    kept: int = 0
    rollbacks: int = 0

    def note_step(self, step: int, aligning: bool) -> None:
        spans = self.skipped if aligning else self.unchecked
        if spans and spans[-1][1] == step - 1:
            spans[-1][1] = step
        else:
            spans.append([step, step])

    def settle(self, keep: bool) -> None:
        if keep:
            self.kept += _count(self.unchecked)
        else:
            self.rolled_back += self.unchecked
            self.rollbacks += 1
        self.unchecked = []

    def rows(self, per_step: int) -> dict[str, int]:
        """A short step at the end of an epoch counts as a full one."""
        steps = {"kept": self.kept, "skipped": _count(self.skipped), "rolled_back": _count(self.rolled_back)}
        return {fate: count * per_step for fate, count in steps.items()}


def _count(spans: list[Span]) -> int:
    return sum(last - first + 1 for first, last in spans)
