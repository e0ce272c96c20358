"""`hfplugins report`: runs side by side, in the terminal and on one page."""

import argparse
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from ..evaluation.history import read_history
from ..evaluation.report import summary, write_page
from ..messages import cell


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
    head, *rows = summary(histories)
    table = Table(*(Column(cell(name), overflow="fold") for name in head))
    for row in rows:
        table.add_row(*map(cell, row))
    Console().print(table)
    write_page(options.output, histories)
    print(f"The plots are in {options.output}.")
    return 0
