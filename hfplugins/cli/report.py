"""`hfplugins report`: runs side by side, in the terminal and on one page."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..errors import UsageError
from ..messages import explained
from .histories import QUANTITIES, History, Quantity, read_history
from .report_page import MARK, page


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins report",
        description="Compare runs: print the figures of their first and saved weights, and write a page of plots.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json")
    parser.add_argument("--output", type=Path, default=Path("report.html"), help="the page (default: report.html)")
    options = parser.parse_args(argv)
    histories = [read_history(name) for name in dict.fromkeys(options.runs)]
    head, *rows = cells = summary(histories)
    table = Table(*(Column(_plain(name), overflow="fold") for name in head))
    for row in rows:
        table.add_row(*map(_plain, row))
    Console().print(table)
    if find_spec("matplotlib") is None:
        raise UsageError("The page of plots needs matplotlib. Install `hfplugins[plots]`.")
    with explained(f"Cannot write {options.output}", OSError):
        if options.output.exists() and MARK.encode() not in options.output.read_bytes()[:500]:
            raise UsageError(f"{options.output} exists and is no earlier report. Choose another `--output`.")
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(page(histories, cells), encoding="utf-8", errors="replace")
    print(f"The plots are in {options.output}.")
    return 0


def summary(histories: Sequence[History]) -> list[list[str]]:
    """A column for each run, under a row of names. What no run has logged is left out."""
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
    """It ends on the saved weights, and says so if the figure is of an earlier step than theirs."""
    if not (series := run.series(quantity)):
        return ""
    if (last := run.last(quantity)) is None:
        return "none kept"
    first = min(series.items())
    shown = [last] if quantity.stepwise or len(series) < 2 else [first, last]
    earlier = f" (step {last[0]})" if last[0] < run.kept < run.steps else ""
    return " → ".join(format(value, ".0%" if quantity.share else ".3g") for _, value in shown) + earlier


def _plain(text: str) -> Text:
    """Neither markup nor a command to the terminal."""
    return Text("".join(char if char.isprintable() else " " for char in text))
