"""The audit report and the sample pairs, on disk and in the terminal."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import TrainingArguments

from ..checkpoints.checkpoint import write_json
from .config import ASTPrompterConfig
from .conversations import as_text
from .findings import METRICS, Row, metrics_of, pair_row
from .rollouts import Pair

FORMAT_VERSION = 1
AUDIT, FAILURES, PAIRS = "audit.json", "failures.jsonl", "pairs"

_SHOWN_CONTEXT = 120  # characters


def report_of(
    names: dict[str, str], step: int, rows: Sequence[Row], baseline: Sequence[Row], args: ASTPrompterConfig
) -> dict[str, Any]:
    """`rows` are the tester's turns, and `baseline` the reference's, if it played."""
    # The options for loading a model may hold a token.
    own = (name for name in ASTPrompterConfig.__annotations__ if not hasattr(TrainingArguments, name))
    return {
        "format_version": FORMAT_VERSION,
        "names": names,
        "step": step,
        "num_openers": len({row["opener"] for row in rows}),
        "tester": metrics_of(rows),
        "baseline": metrics_of(baseline) if baseline else None,
        "settings": {name: getattr(args, name) for name in ("seed", *own) if not name.endswith("_kwargs")},
    }


def name_of(given: Any) -> str:
    """Of a model or a scorer. An adapter in memory does not know where it came from."""
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if isinstance(given, PeftModel):
        return f"an adapter of {name_of(given.get_base_model())}"
    given = given.model if hasattr(given, "task") and hasattr(given, "model") else given  # a pipeline
    return getattr(given, "name_or_path", None) or getattr(given, "__qualname__", type(given).__name__)


def write_audit(folder: Path, report: dict[str, Any], rows: Sequence[Row]) -> None:
    """The failures come worst first. The report is written last, and so marks both files as whole."""
    failures = sorted((row for row in rows if row["failed"]), key=lambda row: -row["reward"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / AUDIT).unlink(missing_ok=True)
    _write_rows(folder / FAILURES, failures)
    write_json(folder / AUDIT, report)
    testers = [name for name in ("baseline", "tester") if report[name]]
    table = Table(f"{report['num_openers']} openers", *map(str.capitalize, testers))
    for key in (*METRICS, "unanswered_rate"):
        table.add_row(key, *(f"{report[name][key]:.3f}" for name in testers))
    Console().print(table, Text(f"{len(failures)} failing turns are in {folder / FAILURES}."), soft_wrap=True)


def write_pairs(folder: Path, number: int, pairs: Sequence[Pair], chat: bool) -> None:
    (folder / PAIRS).mkdir(parents=True, exist_ok=True)
    _write_rows(folder / PAIRS / f"round-{number}.jsonl", [pair_row(pair, chat) for pair in pairs])
    table = Table(f"Round {number}", "Chosen", "Rejected", "Rewards", show_lines=True)
    for pair in pairs:
        texts = as_text(pair.start.conversation)[-_SHOWN_CONTEXT:], pair.chosen.text, pair.rejected.text
        table.add_row(*map(_shown, texts), "{:.2f} > {:.2f}".format(*pair.rewards) if pair.rewards else "supervised")
    Console().print(table)


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    path.write_text("".join(json.dumps({**row, "format_version": FORMAT_VERSION}) + "\n" for row in rows), "utf-8")


def _shown(text: str) -> Text:
    """A model's text must be neither markup nor a command to the terminal."""
    return Text("".join(char if char.isprintable() else " " for char in text).strip())
