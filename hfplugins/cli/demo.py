"""`hfplugins demo`: its arguments, and the tables that it prints."""

import argparse
import time
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from ..messages import cell
from .demo_data import HELD_OUT_TICKETS, QUESTIONS

if TYPE_CHECKING:
    from .demo_training import Answers


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins demo",
        description="Fine-tune a small chat model on a narrow task, without and with Retain, and compare.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    model = parser.parse_args(argv).model

    console, start = Console(), time.monotonic()
    console.print("A chat model is fine-tuned to route a shop's tickets. Can it still answer other questions?\n")
    with console.status("Importing the libraries"):
        from .demo_training import ADDED_LINE, compare
    results = compare(model, console)
    console.print(_scores(results), _samples(results))
    console.print(f"The two fine-tuning runs differ by one line:\n\n    {ADDED_LINE}\n", markup=False, soft_wrap=True)
    console.print(f"Done in {time.monotonic() - start:.0f} s.", highlight=False)
    return 0


def _scores(results: dict[str, "Answers"]) -> Table:
    table = Table("Model", "General answers right", "New tickets routed")
    for name, answers in results.items():
        right = sum(each.is_answered_by(text) for each, text in zip(QUESTIONS, answers.questions, strict=True))
        routed = sum(text == each.answer for each, text in zip(HELD_OUT_TICKETS, answers.tickets, strict=True))
        table.add_row(name, f"{right} of {len(QUESTIONS)}", f"{routed} of {len(HELD_OUT_TICKETS)}")
    return table


def _samples(results: dict[str, "Answers"]) -> Table:
    table = Table("Request", *results, title="Some of the answers", show_lines=True)
    for index, (request, _) in enumerate(QUESTIONS[:3]):
        table.add_row(*map(cell, [request, *(answers.questions[index] for answers in results.values())]))
    table.add_row(*map(cell, [HELD_OUT_TICKETS[0].request, *(answers.tickets[0] for answers in results.values())]))
    return table
