"""What each check of a guarded run found, and what became of each step's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...distributed import ranks
from ...plugin import Host
from .steering import STRENGTHS, WEAKEST, Check, last_good

Span = list[int]  # its first and last step, counted from 1


class History:
    """Each rank names its own rows, and counts those of all."""

    def __init__(self, host: Host) -> None:
        self.checks: list[Check] = []
        self._rows_per_step = host.rows_per_step
        # For each step, the rows that were trained on and those that were left out.
        self._tally = host.record.tables.setdefault("rows", {"counts": torch.zeros(0, 2, dtype=torch.int64)})
        self._unchecked: list[tuple[int, str]] = []  # the step and name of each row since the last good weights
        self._rolled_back: list[tuple[int, str]] = []

    @property
    def steps(self) -> int:
        return len(self._tally["counts"])

    @property
    def rollbacks(self) -> int:
        return sum(not check["kept"] for check in self.checks)

    def add_step(self, names: Sequence[str], trained: int, left_out: int) -> None:
        """With this rank's figures."""
        counts = torch.tensor(ranks.gather((trained, left_out))).sum(0, keepdim=True)
        self._tally["counts"] = torch.cat([self._tally["counts"], counts])
        self._unchecked += [(self.steps, name) for name in names]

    def add_check(self, values: Mapping[str, float], *, passed: bool) -> None:
        self.checks.append({"step": self.steps, "passed": passed, "kept": True, **values})
        if passed:
            self._unchecked = []

    def roll_back(self) -> int:
        """Undo all since the last good weights, and return their step."""
        self.checks[-1]["kept"] = False
        self._rolled_back, self._unchecked = self._rolled_back + self._unchecked, []
        return last_good(self.checks)["step"]

    def rolled_back_rows(self) -> list[dict[str, Any]]:
        return [{"step": step, "request": name} for step, name in sorted(map(tuple, ranks.concat(self._rolled_back)))]

    def outcomes(self, final: int) -> tuple[dict[str, int], dict[str, list[Span]]]:
        """The rows and the steps by their fate, for the weights of step `final`. Later steps count as rolled back."""
        undone = set[int]()
        for place, check in enumerate(self.checks):
            if not check["kept"] and check["step"] <= final:
                undone.update(range(last_good(self.checks[:place])["step"] + 1, check["step"] + 1))
        rows = {"kept": 0, "skipped": 0, "rolled_back": 0}
        steps: dict[str, list[Span]] = {fate: [] for fate in rows}
        for step, (trained, left_out) in enumerate(self._tally["counts"].tolist(), 1):
            fate = "rolled_back" if step in undone or step > final else "kept"
            rows[fate] += trained
            rows["skipped"] += left_out
            if trained or left_out:  # or the step was another plugin's
                _extend(steps[fate if trained else "skipped"], step)
        return rows, steps

    def state_dict(self) -> dict[str, Any]:
        return {"checks": self.checks, "unchecked": self._unchecked, "rolled_back": self._rolled_back}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.checks, self._unchecked, self._rolled_back = state["checks"], state["unchecked"], state["rolled_back"]

    def load_version_1(self, ledger: Mapping[str, Any], steps: int) -> None:
        """It undid every check that failed, and gave whole steps to alignment rows."""
        strengths = dict.fromkeys(STRENGTHS.values(), WEAKEST)
        self.checks = [check | {"passed": check["kept"], **strengths} for check in ledger["checks"]]
        skipped = {step for first, last in ledger["skipped"] for step in range(first, last + 1)}
        fates = [(step not in skipped, step in skipped) for step in range(1, steps + 1)]
        self._tally["counts"] = torch.tensor(fates, dtype=torch.int64) * self._rows_per_step


def _extend(spans: list[Span], step: int) -> None:
    if spans and spans[-1][1] == step - 1:
        spans[-1][1] = step
    else:
        spans.append([step, step])
