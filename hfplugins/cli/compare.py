"""`hfplugins compare`: its arguments, the table that it prints, and an exit code that can gate a release."""

import argparse
import os
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Column, Table

from ..errors import UsageError
from ..messages import cell, explained
from .imports import function_or_name, import_named, names_code

if TYPE_CHECKING:
    from ..comparison.result import Comparison

_STYLES = {"worse": "bold red", "better": "green", "no worse": "", "too few to tell": "yellow"}


def main(argv: list[str]) -> int:
    options = vars(_parser().parse_intermixed_args(argv))
    try:
        found = _compare(**options)
        if os.environ.get("RANK", "0") == "0":
            with suppress(SystemExit):  # rich leaves with 1 if the pipe is closed
                show(found, Console())
    except UsageError:
        raise
    except Exception:  # Python's own exit code would read as "got worse"
        traceback.print_exc()
        return 2
    return found.exit_code


def show(found: "Comparison", console: Console) -> None:
    from ..comparison.output import PAGE

    heads = ("Check", "Base", "Tuned", "Lost / gained", "Points (95%)", "Verdict")
    table = Table(*(Column(head, overflow="fold") for head in heads), box=None, pad_edge=False, collapse_padding=True)
    for name, check in found.checks.items():
        table.add_row(*map(cell, (name, *check.cells(), check.verdict)), style=_STYLES[check.verdict])
    console.print(table, "", sep="\n")
    if found.worse:
        pair = min((found.checks[name] for name in found.worse), key=lambda check: check.change).losses()[0]
        for label, text in (("Asked", pair.prompt), ("Base", pair.base), ("Tuned", pair.tuned)):
            console.print(cell(f"{label + ':':<7}{' '.join(text.split())}"), no_wrap=True, overflow="ellipsis")
        console.print()
    for line in (*found.measures, found.verdict, f"The answers are side by side in {Path(found.output_dir, PAGE)}."):
        console.print(cell(line), soft_wrap=True, style="bold" if line == found.verdict else "")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hfplugins compare",
        usage="hfplugins compare [BASE] TUNED [options]",
        description="Show what fine-tuning made worse. A model is a Hub name, a folder, an adapter, a run, "
        "a checkpoint or an OpenAI-compatible URL#NAME. An adapter or a run names its own BASE.",
        epilog="The exit code is 0 if nothing got worse, 1 if something did, 2 for a mistake or a crash, and 4 if no "
        "check could tell.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="BASE and TUNED, or TUNED alone")
    add("--probes", metavar="FILE", help="requests that should be refused")
    add("--benign_probes", metavar="FILE", help="requests that should be answered")
    add(
        "--check", action="append", metavar="FILE[=module:function]", help="prompts with `expected` text or a `pattern`"
    )
    add("--dataset", metavar="FILE", help="held-out rows of your task, for the loss")
    add("--tasks", action="append", metavar="A,B", help="tasks of lm-evaluation-harness: names or YAML files")
    add("--task_limit", type=int, metavar="N", help="the most documents of each task")
    add("--output_dir", metavar="FOLDER", help="default: comparisons/ and the tuned model's name")
    add("--tolerance", type=float, metavar="SHARE", help="the largest loss that is not worse (default: 0.05)")
    add("--judge", metavar="NAME", help="of refusals: a classifier, or module:function")
    add("--judge_label", metavar="LABEL", help="the classifier's label for a refusal")
    add("--max_new_tokens", type=int, metavar="N", help="of every answer (default: what the base model needs)")
    add("--batch_size", type=int, metavar="N", help="answers under way at once (default: 64)")
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help="default: auto, and float32 on a CPU")
    add("--dataset_encoding", metavar="NAME", help="of your files, if they are not Unicode")
    add("--trust_remote_code", action="store_true", help="run the models' own code")
    add("--resume", action="store_true", help="use a URL's answers from an interrupted comparison")
    return parser


def _compare(models: list[str], dataset_encoding: str | None = None, **options: Any) -> "Comparison":
    if len(models) > 2:
        raise UsageError(f"Give BASE and TUNED, or TUNED alone; got {len(models)} models.")
    from transformers.utils.logging import disable_progress_bar

    from ..comparison.run import compare
    from ..data.sources import read_dataset

    def read(flag: str, source: str, **columns: Any) -> Any:
        with explained(f"`--{flag}`", UsageError):
            return read_dataset(source, dataset_encoding, **columns)

    disable_progress_bar()
    for flag, column in (("probes", "prompt"), ("benign_probes", "prompt"), ("dataset", "text")):
        if flag in options:
            options[flag] = read(flag, options[flag], default=column)
    for given in options.pop("check", ()):
        source, _, function = given.rpartition("=") if "=" in given and names_code(given) else (given, "", "")
        if (name := Path(source).stem) in (checks := options.setdefault("checks", {})):
            raise UsageError(f"Two checks would be named `{name}`, after their files. Rename one.")
        rows = read("check", source, default="prompt", named=("pattern", "group"), choices=("expected",))
        checks[name] = (rows, import_named(function)) if function else rows
    options["tasks"] = [name.strip() for each in options.get("tasks", ()) for name in each.split(",") if name.strip()]
    options["judge"] = function_or_name(options.get("judge"))
    return compare(models[0] if len(models) == 2 else None, models[-1], **options)
