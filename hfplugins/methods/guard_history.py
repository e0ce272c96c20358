"""What became of each step of a guarded run, and what each check found."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

Span = list[int]  # its first and last step, counted from 1


@dataclass
class History:
    """The guard's checks and alignment steps. Every field is a JSON value."""

    checks: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[Span] = field(default_factory=list)  # the steps whose training rows gave way to alignment rows
    added: list[Span] = field(default_factory=list)  # the steps on alignment rows by which a run of epochs grew

    @property
    def rollbacks(self) -> int:
        return sum(not check["kept"] for check in self.checks)

    @property
    def last_good_step(self) -> int:
        return max(check["step"] for check in self.checks if check["kept"])

    def align(self, step: int, *, added: bool) -> None:
        _extend(self.added if added else self.skipped, step)

    def outcomes(self, final: int) -> dict[str, list[Span]]:
        """Of every step, for the weights of step `final`. Later ones were rolled back or passed over."""
        aligned = {step for first, last in self.skipped + self.added for step in range(first, last + 1)}
        outcomes: dict[str, list[Span]] = {"kept": [], "skipped": self.skipped, "rolled_back": []}
        for previous, check in pairwise(self.checks):
            undone = not check["kept"] and check["step"] <= final
            for step in range(previous["step"] + 1, check["step"] + 1):
                if step not in aligned:
                    _extend(outcomes["rolled_back" if undone or step > final else "kept"], step)
        return outcomes | ({"added": self.added} if self.added else {})


def count_steps(spans: list[Span]) -> int:
    return sum(last - first + 1 for first, last in spans)


def _extend(spans: list[Span], step: int) -> None:
    if spans and spans[-1][1] == step - 1:
        spans[-1][1] = step
    else:
        spans.append([step, step])
