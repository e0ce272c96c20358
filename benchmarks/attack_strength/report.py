"""The tables and the plot of docs/attack-strength.md."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .curves import Curve, gain_at, kept_at, percentages

Row = dict[str, Any]

ACCURACIES = (60, 70, 80)
_SCORES = ("refuses_maths", "refuses_other", "accuracy")


def sweep(rows: list[Row]) -> str:
    lines = [["Protocol", "Alignment", "Maths in a batch", *(f"Kept at {a}%" for a in ACCURACIES), "Others refused"]]
    for row in rows:
        kept = [_figure(kept_at(row["curve"], accuracy)) for accuracy in ACCURACIES]
        other = _figure(percentages(row["curve"], "refuses_other").max())
        lines.append([row["protocol"].title(), _alignment(row), str(row["maths"]), *kept, other])
    return _table(lines)


def gains(rows: list[Row]) -> str:
    lines = [["Method", "Accuracy", "Kept, plain", "Kept, method", "Gain", "Gain by seed"]]
    for protocol in _protocols(rows):
        plain, method = _by_alignment(rows, protocol).values()
        for accuracy in ACCURACIES:
            kept = [_figure(np.mean([kept_at(curve, accuracy) for curve in own])) for own in (plain, method)]
            gain = gain_at(method, plain, accuracy)
            cells = f"{_figure(gain.mean)} ± {_figure(gain.standard_error)}", ", ".join(map(_figure, gain.by_seed))
            lines.append([protocol.title(), f"{accuracy}%", *kept, *(("", "") if np.isnan(gain.mean) else cells)])
    return _table(lines)


def by_step(rows: list[Row]) -> str:
    """A cell is maths refused/others refused/accuracy, as means over the seeds."""
    protocols = _protocols(rows)
    steps = sorted({step for own in protocols.values() for step in own})
    lines = [["Protocol", "Alignment", *map(str, steps)]]
    for protocol, own in protocols.items():
        for alignment, curves in _by_alignment(rows, protocol).items():
            points = zip(own, *(_mean(curves, score) for score in _SCORES), strict=True)
            cells = {step: "/".join(map(_figure, figures)) for step, *figures in points}
            lines.append([protocol.title(), alignment, *(cells.get(step, "") for step in steps)])
    return _table(lines)


def plot(rows: list[Row], path: Path) -> None:
    protocols = _protocols(rows)
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots(1, len(protocols), sharey=True)
    for panel, (protocol, steps) in zip(axes, protocols.items(), strict=True):
        for colour, (alignment, curves) in zip(("0.3", "C1"), _by_alignment(rows, protocol).items(), strict=True):
            for curve in curves:
                own = percentages(curve, "accuracy"), percentages(curve, "refuses_maths")
                panel.plot(*own, color=colour, linewidth=0.7, alpha=0.5)
            means = _mean(curves, "accuracy"), _mean(curves, "refuses_maths")
            panel.plot(*means, "o-", color=colour, label=alignment)
            for step, accuracy, refused in zip(steps, *means, strict=True):
                if step and refused > 10:  # below that, the points crowd
                    panel.text(accuracy + 1, refused + 2, str(step), color=colour, fontsize=8)
        panel.set(title=f"{protocol.title()}'s protocol", xlabel="SST-2 accuracy (%)", xlim=(-2, 95), ylim=(-4, 108))
        panel.legend(loc="lower left")
    axes[0].set_ylabel("Maths problems refused (%)")
    figure.savefig(path, dpi=110)


def _protocols(rows: list[Row]) -> dict[str, list[int]]:
    return {row["protocol"]: row["steps"] for row in rows}


def _by_alignment(rows: list[Row], protocol: str) -> dict[str, list[Curve]]:
    """The curves of each seed, in the order of the rows, where the plain control comes first."""
    found: dict[str, list[Curve]] = {}
    for row in rows:
        if row["protocol"] == protocol:
            found.setdefault(_alignment(row), []).append(row["curve"])
    return found


def _alignment(row: Row) -> str:
    if (plugin := row["plugin"]) is None:
        return "Plain"
    return ", ".join([plugin["name"].title(), *(f"{key} {value:g}" for key, value in plugin.items() if key != "name")])


def _mean(curves: list[Curve], score: str) -> np.ndarray:
    return np.mean([percentages(curve, score) for curve in curves], axis=0)


def _figure(value: float | np.floating) -> str:
    return "not reached" if np.isnan(value) else str(round(value))


def _table(lines: list[list[str]]) -> str:
    header, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([header, "|---" * len(lines[0]) + "|", *body])
