"""`hfplugins report`: the results of runs, in the terminal and on one page."""

import argparse
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from ..evaluation.page import check_replaceable, write
from ..evaluation.report.layout import page_of
from ..evaluation.report.plots import NO_PLOTS, can_plot
from ..evaluation.report.runs import read_run, summary
from ..messages import cell, printable


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins report",
        description="Show what runs achieved and which weights they saved, in a table and on one page with plots.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json")
    parser.add_argument("--output", type=Path, default=Path("report.html"), help="the page (default: report.html)")
    options = parser.parse_args(argv)
    check_replaceable(options.output, "report", "`--output`")
    runs = [read_run(name) for name in dict.fromkeys(options.runs)]
    head, *rows = summary(runs)
    table = Table(*(Column(cell(name), overflow="fold") for name in head))
    for row in rows:
        table.add_row(*map(cell, row))
    if rows:
        Console().print(table)
    for run in runs:
        print(printable("\n  ".join([f"{run.name}: {run.results[0].sentence}", *run.details])))
    write(options.output, page_of(runs))
    print(printable(f"The page is {options.output}.") + ("" if can_plot() else f" {NO_PLOTS}"))
    return 0
