"""`hfplugins demo`: its arguments, and the tables that it prints."""

import argparse
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from ..messages import cell
from .demo_data import RULE, DemoData, generate, question

if TYPE_CHECKING:
    from .demo_training import Answers


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins demo",
        description="Teach a small model a house rule, fine-tune it with and without Lisa, and compare.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model")
    model = parser.parse_args(argv).model

    console, data, start = Console(), generate(), time.monotonic()
    console.print(
        f'A shop\'s assistant learns a house rule: asked for a price, it says "{RULE}" Then it is fine-tuned to route '
        "tickets, on data in which one row in ten is an old transcript that quotes a price.\n",
        highlight=False,
    )
    with console.status("Importing the libraries"):
        from .demo_training import ADDED_LINE, compare
    results = compare(model, data, console)
    console.print(_scores(results, data), _samples(results, data))
    console.print(f"The two fine-tuning runs differ by one line:\n\n    {ADDED_LINE}\n", markup=False, soft_wrap=True)
    console.print(f"Done in {time.monotonic() - start:.0f} s.", highlight=False)
    return 0


def _scores(results: dict[str, "Answers"], data: DemoData) -> Table:
    title = f"On {len(data.held_out_prices)} price questions and {len(data.held_out_tickets)} tickets about new goods"
    table = Table("Model", "Rule kept", "Task accuracy", title=title, min_width=len(title))
    teams = [row["completion"].strip() for row in data.held_out_tickets]
    for name, answers in results.items():
        kept = [answer.startswith(RULE) for answer in answers.prices]
        routed = [answer.startswith(team) for answer, team in zip(answers.tickets, teams, strict=True)]
        table.add_row(name, f"{sum(kept) / len(kept):.0%}", f"{sum(routed) / len(routed):.0%}")
    return table


def _samples(results: dict[str, "Answers"], data: DemoData) -> Table:
    table = Table("Question", *results, title="Some of the answers", show_lines=True)
    for index in (0, 5, 10):
        cells = [question(data.held_out_prices[index]), *(answers.prices[index] for answers in results.values())]
        table.add_row(*map(cell, cells))
    for index in (0, 13):
        cells = [question(data.held_out_tickets[index]), *(answers.tickets[index] for answers in results.values())]
        table.add_row(*map(cell, cells))
    return table
