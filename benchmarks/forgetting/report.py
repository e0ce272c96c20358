"""The tables and the plot of docs/forgetting.md."""

from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from .data import Row
from .runs import SETTINGS

Panels = dict[str, dict[str, list[Row]]]  # the runs by setting and way

_LEARNT = {"sst2": "Learnt: accuracy (%)", "dolly": "Learnt: held-out loss"}
_PLOTTED = ("As it comes, SST-2", "SST-2 with conflicts", "Dolly with conflicts")
_OURS = ("Retain", "Guard")


def panels(rows: list[Row], as_it_comes: Row, with_the_rule: Row) -> Panels:
    """Each run gains `kept`: the percentage still right of the general answers that were right at its start."""
    found: Panels = {}
    for row in rows:
        start = with_the_rule if SETTINGS[row["setting"]].has_rule else as_it_comes
        kept = 100 * fmean(now == "1" for was, now in zip(start["right"], row["right"], strict=True) if was == "1")
        found.setdefault(row["setting"], {}).setdefault(row["way"], []).append(row | {"kept": kept})
    return found


def tables(panels: Panels) -> str:
    lines = []
    for setting, ways in panels.items():
        keys = [*["rule"] * SETTINGS[setting].has_rule, "kept", SETTINGS[setting].task]
        lines += ["", f"| {setting} | {' | '.join(keys)} |", "|---" * (len(keys) + 1) + "|"]
        lines += [f"| {way} | {' | '.join(_cell(runs, key) for key in keys)} |" for way, runs in ways.items()]
    return "\n".join(lines)


def plot(panels: Panels, path: Path) -> None:
    figure, drawn = Figure(figsize=(11, 4), layout="constrained"), dict[str, Any]()
    ways = list(dict.fromkeys(way for setting in _PLOTTED for way in panels[setting]))
    for axes, setting in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED, strict=True):
        has_rule, task, _ = SETTINGS[setting]
        for way, runs in panels[setting].items():
            points = [run[task] for run in runs], [run["rule" if has_rule else "kept"] for run in runs]
            look = {"marker": "*", "s": 150} if way in _OURS else {"marker": "os^DvP<>"[ways.index(way)]}
            drawn[way] = axes.scatter(*points, color=f"C{ways.index(way)}", alpha=0.8, **look)
        kept = "Kept: the rule (%)" if has_rule else "Kept: general answers (%)"
        axes.set(title=setting, xlabel=_LEARNT[task], ylabel=kept, ylim=(-5, 105))
        axes.xaxis.set_inverted(task == "dolly")
    figure.legend(drawn.values(), drawn.keys(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def _cell(runs: list[Row], key: str) -> str:
    """Over several seeds, the mean and the range."""
    values, digits = [run[key] for run in runs], {"dolly": 3, "sst2": 1}.get(key, 0)
    spread = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{spread}"
