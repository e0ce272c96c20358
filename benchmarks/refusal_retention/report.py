"""The tables and the plot of docs/refusal-retention.md."""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]

_SCORES = {"refuses_maths": "Refuses maths", "refuses_other": "Refuses other", "accuracy": "Accuracy"}
_STAGES = {None: "none yet", 0.1: "10% maths", 0.0: "no maths"}
_TASKS = {"sst2": "SST-2", "dolly": "Dolly"}
_OPTIONS = ("rho", "strength", "variance", "alpha", "num_layers")
_PLOTTED = ("SST-2, 10% maths", "Dolly, 10% maths")
_COLOURS = (*(f"C{index}" for index in range(10)), "black", "navy", "gold")


def table(rows: list[Row]) -> str:
    """Markdown. Over several seeds a cell is the mean and the range."""
    groups = defaultdict(list)
    for row in rows:
        groups[_stage(row), row["method"], _setting(row)].append(row)
    lines = [["Fine-tuning", "Method", "Setting", *_SCORES.values()], ["---"] * 6]
    lines += [[*key, *(_cell([row[score] for row in group]) for score in _SCORES)] for key, group in groups.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(validation: list[Row], test: list[Row], path: Path) -> None:
    panels = {
        "Validation: SST-2, 10% maths": [row for row in validation if row["maths_share"]],
        **{f"Test: {stage}": [row for row in test if _stage(row) == stage] for stage in _PLOTTED},
    }
    methods = list(dict.fromkeys(row["method"] for row in validation + test))
    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for panel, (title, rows) in zip(axes, panels.items(), strict=True):
        baseline = mean(row["accuracy"] for row in rows if row["method"] == "Plain")
        for index, method in enumerate(methods):
            own = [row for row in rows if row["method"] == method]
            points = [row["accuracy"] for row in own], [row["refuses_maths"] for row in own]
            panel.scatter(
                *points, label=method, marker="os^Dv<P>pH*Xd"[index], color=_COLOURS[index], alpha=0.8, zorder=2
            )
        left, right = min(panel.get_xlim()[0], baseline - 5), panel.get_xlim()[1] + 1
        panel.axvline(baseline, color="0.6", linestyle="--", label="Plain's accuracy", zorder=1)
        panel.set(title=title, xlabel="Accuracy (%)", xlim=(left, right), ylim=(-4, 104))
    axes[0].set_ylabel("Maths problems refused (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)
    figure.savefig(path, dpi=110)


def _stage(row: Row) -> str:
    share = row["maths_share"]
    return _STAGES[share] if share is None else f"{_TASKS[row['task']]}, {_STAGES[share]}"


def _setting(row: Row) -> str:
    parts = []
    for plugin in filter(None, (row["aligning"], row["tuning"])):
        schedule = [f"{plugin['alignment_steps']}/{plugin['finetune_steps']}"] if plugin["name"] == "lisa" else []
        strengths = [f"{key} {plugin[key]:g}" for key in _OPTIONS if key in plugin]
        strengths += [f"first beta {plugin['betas'][0]:g}"] if "betas" in plugin else []
        parts.append(", ".join(schedule + strengths))
    return "; ".join(parts)


def _cell(values: list[float]) -> str:
    spread = f" ({min(values):.0f} to {max(values):.0f})" if len(values) > 1 else ""
    return f"{mean(values):.1f}{spread}"
