"""The logged figures by step. No text of a run enters a plot."""

import io
import math
from base64 import b64encode
from collections.abc import Sequence
from importlib.util import find_spec

from ..page import Html, tag
from .history import History
from .quantities import QUANTITIES, Quantity
from .result import note
from .runs import Run

NO_PLOTS = "The plots need matplotlib. Install `hfplugins[plots]`, and run the report again."

# Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES = ("solid", "dashed", "dotted")
_MOST_MARKED = 40


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def plots(runs: Sequence[Run]) -> list[Html]:
    histories = {index: run.history for index, run in enumerate(runs) if run.history}
    if not (curves := [each for each in QUANTITIES if any(len(each.series(h)) > 1 for h in histories.values())]):
        return []
    if not can_plot():
        return [note(NO_PLOTS)]
    legend = [
        tag("span", tag("i", style="border-top: 3px {1} {0}".format(*_style(index))), runs[index].name)
        for index in histories
        if len(runs) > 1
    ]
    images = tag("div", *(_plot(histories, each) for each in curves), class_="plots")
    parts = [tag("section", tag("div", *legend, class_="legend"), images)]
    if any(run.kept != run.steps for run in histories.values()):
        parts.append(note("An upright dotted line marks the step whose weights were kept."))
    return parts


def _style(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _LINES[index // len(_COLOURS) % len(_LINES)]


def _plot(histories: dict[int, History], quantity: Quantity) -> Html:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(4.8, 3), layout="constrained")
    axes = figure.subplots()
    # A phase is the mean over the steps before its line, and a count of rollbacks holds until the next.
    drawing = ("steps-pre" if quantity.share else "steps-post") if quantity.stepwise else "default"
    for index, run in histories.items():
        points = sorted(quantity.series(run).items())
        steps, values = [step for step, _ in points], [v if math.isfinite(v) else math.nan for _, v in points]
        (colour, line), marker = _style(index), "." if len(points) <= _MOST_MARKED else ""
        axes.plot(steps, values, color=colour, linestyle=line, marker=marker, drawstyle=drawing, alpha=0.85)
        if points and run.kept != run.steps:
            axes.axvline(run.kept, color=colour, linestyle="dotted", linewidth=1)
    last = max(1, *(run.steps for run in histories.values()))
    axes.set(title=quantity.title, xlabel="Step", xlim=(-0.02 * last, 1.02 * last))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    if quantity.share:
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif quantity.stepwise:
        axes.set_ylim(-0.1, max(1.1, axes.get_ylim()[1]))
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
    return tag("img", alt=f"{quantity.title} by step", src=source)
