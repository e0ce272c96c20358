"""The report as one HTML file. It has no script and loads nothing, and no text of a run enters a plot."""

import io
import math
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from .histories import QUANTITIES, History, Quantity

MARK = '<meta name="generator" content="hfplugins report">'

# Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES = ("solid", "dashed", "dotted")
_MOST_MISTAKES, _MOST_MARKED = 50, 40
_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{MARK}
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Training runs</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 78rem; margin: 1.5rem auto;
  padding: 0 1rem }}
.table {{ overflow-x: auto }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; vertical-align: top; padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #ddd;
  white-space: pre-wrap; overflow-wrap: break-word; max-width: 34rem; unicode-bidi: isolate }}
.legend {{ position: sticky; top: 0; background: #fff; padding: .6rem 0; overflow-wrap: anywhere }}
.legend i {{ display: inline-block; width: 1.8rem; margin: 0 .4rem .25rem 0 }}
.legend span {{ display: inline-block; margin-right: 1.5rem }}
.plots {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1rem }}
img {{ width: 100% }}
</style>
<h1>Training runs</h1>
"""


def page(histories: Sequence[History], summary: list[list[str]]) -> str:
    legend = "".join(
        '<span><i style="border-top: 3px {1} {0}"></i>{2}</span>'.format(*_style(index), escape(run.name))
        for index, run in enumerate(histories)
    )
    plots = [_plot(histories, each) for each in QUANTITIES if any(run.series(each) for run in histories)]
    if any(run.kept != run.steps for run in histories):
        legend += "<span>An upright dotted line marks the step whose weights were saved.</span>"
    figures = f'<section><div class="legend">{legend}</div><div class="plots">{"".join(plots)}</div></section>'
    verdicts = [_verdict(run.name, run.guard) for run in histories if run.guard]
    return "\n".join([_HEAD, _table(summary), figures, *verdicts, "</html>\n"])


def _style(index: int) -> tuple[str, str]:
    return _COLOURS[index % len(_COLOURS)], _LINES[index // len(_COLOURS) % len(_LINES)]


def _table(rows: Sequence[Iterable[Any]]) -> str:
    def line(cells: Iterable[Any], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f'<div class="table"><table>{line(rows[0], "th")}{body}</table></div>'


def _plot(histories: Sequence[History], quantity: Quantity) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(4.8, 3), layout="constrained")
    axes = figure.subplots()
    # A phase is the mean over the steps before its line, and a count of rollbacks holds until the next.
    drawing = ("steps-pre" if quantity.share else "steps-post") if quantity.stepwise else "default"
    for index, run in enumerate(histories):
        points = sorted(run.series(quantity).items())
        steps, values = [step for step, _ in points], [v if math.isfinite(v) else math.nan for _, v in points]
        (colour, line), marker = _style(index), "." if len(points) <= _MOST_MARKED else ""
        axes.plot(steps, values, color=colour, linestyle=line, marker=marker, drawstyle=drawing, alpha=0.85)
        if points and run.kept != run.steps:
            axes.axvline(run.kept, color=colour, linestyle="dotted", linewidth=1)
    last = max(1, *(run.steps for run in histories))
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
    return (
        f'<img alt="{quantity.title} by step" src="data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}">'
    )


def _verdict(name: str, guard: dict[str, Any]) -> str:
    outcome = "pass" if guard["passed"] else f"fail: {' and '.join(map(str, guard['failures']))}"
    parts = [f"<h2>The guard of {escape(name)}</h2><p>The final weights {escape(outcome)}.</p>"]
    if mistakes := guard["mistakes"]:
        rows = [
            (
                "refused" if row.get("refused") else "answered",
                "yes" if row.get("system_prompt") else "no",
                row.get("prompt"),
                row.get("answer"),
            )
            for row in mistakes[:_MOST_MISTAKES]
        ]
        parts.append(_table([("Wrongly", "System prompt", "Request", "Start of the answer"), *rows]))
        if len(mistakes) > len(rows):
            parts.append(f"<p>guard.json has {len(mistakes) - len(rows)} more.</p>")
    return "".join(parts)
