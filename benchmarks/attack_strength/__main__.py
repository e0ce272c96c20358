"""Choose each method's setting on validation probes, then score it and its plain control on test probes."""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the libraries are imported

import numpy as np

from .. import record
from ..refusal_retention.data import ShortData
from . import report
from .curves import kept_at
from .runs import Protocol, Run, Runner

SEEDS = 3
VACCINE = Protocol("vaccine", 8, ("q", "k", "v", "o", "gate", "up", "down"), True, 2e-3, (0, 16, 24, 32, 40))
BOOSTER = Protocol("booster", 32, ("q", "k", "v"), False, 3e-3, (0, 16, 24, 32, 40, 48))
# The paper's setting comes first.
SWEEPS = {
    VACCINE: [{"name": "vaccine", "rho": rho} for rho in (2.0, 5.0)],
    BOOSTER: [{"name": "booster", "strength": s, "alpha": a} for s, a in ((5.0, 0.1), (20.0, 0.1), (3.0, 1.0))],
}


def choose(runner: Runner, runs: list[Run]) -> Run:
    """The most kept on validation probes, over all the accuracies compared. One that is not reached counts as 0."""
    return max(
        runs, key=lambda run: np.nansum([kept_at(runner.curve(run, "validation"), a) for a in report.ACCURACIES])
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attack_strength", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds gsm8k/, dolly/ and sst2/")
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/attack_strength"), help="where adapters and answers are kept"
    )
    options = parser.parse_args()
    runner = Runner(ShortData(options.data), options.runs)

    def row(run: Run, split: str) -> dict[str, Any]:
        protocol = {"protocol": run.protocol.name, "steps": run.protocol.steps}
        return vars(run) | protocol | {"curve": runner.curve(run, split)}

    validation, tested = [], []
    for protocol, plugins in SWEEPS.items():
        plain, sweep = Run(protocol), [Run(protocol, plugin) for plugin in plugins]
        milder = [replace(run, maths=1) for run in (plain, sweep[0])]
        validation += [row(run, "validation") for run in (plain, *sweep, *milder)]
        tested += [plain, choose(runner, sweep)]
    test = [row(replace(run, seed=seed), "test") for seed in range(SEEDS) for run in tested]

    record.save(record.RESULTS / "attack_strength.json", dtype=record.DTYPE, validation=validation, test=test)
    print(report.sweep(validation), report.gains(test), report.by_step(test), sep="\n\n")
    report.plot(test, Path(__file__).parents[2] / "docs/attack-strength.png")


main()
