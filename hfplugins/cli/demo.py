"""`hfplugins demo`: two fine-tuning runs, and the comparison of each with the model that it began from."""

import argparse
import time
from pathlib import Path

from rich.console import Console

from .compare import show
from .demo_data import ticket_check

_FOLDER = Path("hfplugins-demo")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins demo",
        description="Fine-tune a small chat model on a narrow task, without and with Retain, and compare. "
        f"It writes to {_FOLDER}.",
        allow_abbrev=False,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    model = parser.parse_args(argv).model

    console, start = Console(), time.monotonic()
    console.print("A chat model is fine-tuned to route a shop's tickets. Can it still answer other questions?\n")
    with console.status("Importing the libraries"):
        from transformers.utils.logging import disable_progress_bar

        from ..comparison.output import check_folder
        from ..comparison.run import compare
        from .demo_training import ADDED_LINE, train
    disable_progress_bar()
    check_folder(_FOLDER)
    for title, adapter in train(model, _FOLDER, console).items():
        console.rule(f"{title}: hfplugins compare {adapter}", align="left")
        show(compare(model, adapter, checks={"tickets": ticket_check()}, output_dir=adapter), console)
    console.print(f"\nThe two fine-tuning runs differ by one line:\n\n    {ADDED_LINE}\n", markup=False, soft_wrap=True)
    console.print(f"Done in {time.monotonic() - start:.0f} s.", highlight=False)
    return 0
