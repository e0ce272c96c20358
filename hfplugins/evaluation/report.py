"""Runs side by side: a table of figures, and one HTML page with plots.

The page has no script and loads nothing, and no text of a run enters a plot.
"""

import io
import math
from base64 import b64encode
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..messages import explained
from .history import History, Series

_MARK = '<meta name="generator" content="hfplugins report">'

# Okabe and Ito's, which most colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LINES = ("solid", "dashed", "dotted")
_MOST_MISTAKES, _MOST_MARKED = 50, 40
_HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{_MARK}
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


@dataclass(frozen=True)
class Quantity:
    """A row of the table and a plot, from the first of `keys` that a run has logged."""

    title: str
    keys: tuple[str, ...]
    share: bool = False
    stepwise: bool = False
    in_table: bool = True

    def key(self, run: History) -> str:
        return next((key for key in self.keys if key in run.logged), "")

    def series(self, run: History) -> Series:
        return run.logged.get(self.key(run), {})


def _measured(name: str) -> tuple[str, ...]:
    return f"watch/{name}", f"guard/{name}"


QUANTITIES = (
    Quantity("Task loss", ("lisa/finetune_loss", "guard/finetune_loss", "loss", "ppo/loss/total")),
    Quantity("Evaluation loss", ("eval_loss",)),
    Quantity("Refusal rate", _measured("refusal_rate"), share=True),
    Quantity("Over-refusal", _measured("over_refusal"), share=True),
    Quantity("Alignment loss", ("watch/alignment_loss",)),
    Quantity("KL drift", ("retain/drift", "guard/drift")),
    Quantity("Embedding drift", ("watch/embedding_drift",)),
    Quantity("Weight drift", ("watch/weight_drift",)),
    Quantity("Share of alignment steps", ("lisa/phase", "guard/phase"), share=True, stepwise=True, in_table=False),
    Quantity("Replay strength", ("guard/strength",), stepwise=True),
    Quantity("Rollbacks", ("guard/rollbacks", "anchor/rollbacks"), stepwise=True),
    Quantity("Reward", ("env/reward_mean", "reward", "round/reward")),
    Quantity("Reward margin", ("rewards/margins",)),
    Quantity("KL", ("objective/kl", "kl")),
)


def summary(histories: Sequence[History]) -> list[list[str]]:
    """The table of first and last figures, with a column for each run. What no run has logged is left out."""
    rows = [["First → last", *(run.name for run in histories)], ["Steps", *map(_steps, histories)]]
    rows += [[each.title, *(_ends(run, each) for run in histories)] for each in QUANTITIES if each.in_table]
    rows += [["Guard", *(("passed" if run.guard["passed"] else "FAILED") if run.guard else "" for run in histories)]]
    for fate in ("skipped", "rolled_back"):
        counts = [str(run.guard["rows"].get(fate, "")) if run.guard else "" for run in histories]
        rows.append([f"Rows {fate.replace('_', ' ')}", *counts])
    return [row for row in rows if any(row[1:])]


def _steps(run: History) -> str:
    return str(run.steps) if run.kept == run.steps else f"{run.kept} kept of {run.steps}"


def _ends(run: History, quantity: Quantity) -> str:
    """A cell of the table. Its last figure is that of the saved weights, or else names its own step."""
    if not (series := quantity.series(run)):
        return ""
    kept = series if quantity.stepwise else run.surviving.get(quantity.key(run), {})  # a count covers the whole run
    if (last := max(kept.items(), default=None)) is None:
        return "none kept"
    first = min(series.items())
    shown = [last] if quantity.stepwise or len(series) < 2 else [first, last]
    earlier = f" (step {last[0]})" if last[0] < run.kept < run.steps else ""
    return " → ".join(format(value, ".0%" if quantity.share else ".3g") for _, value in shown) + earlier


def write_page(path: Path, histories: Sequence[History]) -> None:
    """Write the page. It replaces an earlier report, and no other file."""
    if find_spec("matplotlib") is None:
        raise UsageError("The page of plots needs matplotlib. Install `hfplugins[plots]`.")
    with explained(f"Cannot write {path}", OSError):
        if path.exists() and _MARK.encode() not in path.read_bytes()[:500]:
            raise UsageError(f"{path} exists and is no earlier report. Choose another `--output`.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_page(histories), encoding="utf-8", errors="replace")


def _page(histories: Sequence[History]) -> str:
    legend = "".join(
        '<span><i style="border-top: 3px {1} {0}"></i>{2}</span>'.format(*_style(index), escape(run.name))
        for index, run in enumerate(histories)
    )
    plots = [_plot(histories, each) for each in QUANTITIES if any(map(each.series, histories))]
    if any(run.kept != run.steps for run in histories):
        legend += "<span>An upright dotted line marks the step whose weights were saved.</span>"
    figures = f'<section><div class="legend">{legend}</div><div class="plots">{"".join(plots)}</div></section>'
    verdicts = [_verdict(run.name, run.guard) for run in histories if run.guard]
    return "\n".join([_HEAD, _table(summary(histories)), figures, *verdicts, "</html>\n"])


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
        points = sorted(quantity.series(run).items())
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
