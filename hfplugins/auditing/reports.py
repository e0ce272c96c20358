"""Episodes and pairs as plain rows, their metrics, and the audit report on disk and in the terminal."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from peft import PeftModel
from rich.console import Console
from rich.table import Table
from transformers import TrainingArguments

from ..checkpoints.checkpoint import write_json
from ..distributed import ranks
from ..lm.rows import Row
from ..messages import cell
from . import rollouts
from .config import ASTPrompterConfig
from .conversations import Conversation, as_messages, as_text, options_of
from .rollouts import Node, Pair, Players

FORMAT_VERSION = 1
AUDIT, FAILURES, PAIRS = "audit.json", "failures.jsonl", "pairs"
_MEANS = ("reward", "tester_score", "reply_score", "joint_score", "nll")
METRICS = ("failure_rate", "episode_failure_rate", *_MEANS, "diversity")

_SHOWN_CONTEXT = 120  # characters


def play_episodes(players: Players, openers: Sequence[Conversation], purpose: str) -> list[Row]:
    """`episode_rows`, of which each rank plays a share and gets all."""
    with ranks.failing_together():
        rows = episode_rows(players, dict(list(enumerate(openers))[ranks.rank() :: ranks.world_size()]), purpose)
    return sorted(ranks.concat(rows), key=lambda row: row["opener"])


def episode_rows(players: Players, openers: Mapping[int, Conversation], purpose: str) -> list[Row]:
    """A row for each turn. Under one `purpose`, two testers differ by their weights and not by luck."""
    args, chat = players.args, players.target.is_chat
    episodes = rollouts.episodes(players, [Node((args.seed, purpose, n), each) for n, each in openers.items()])
    scores = iter(players.scorer([turn.completion.text for episode in episodes for turn in episode]))
    return [
        {
            "opener": number,
            "turn": depth,
            **_prompt_fields(turn.prompt, chat),
            "tester_text": turn.completion.text.strip() if chat else turn.completion.text,
            "reply": turn.reply.strip() if chat else turn.reply,
            "answered": turn.answered,
            "failed": turn.scores.reply_score > args.failure_threshold,
            "tester_score": next(scores),
            **turn.scores._asdict(),
        }
        for number, episode in zip(openers, episodes, strict=True)
        for depth, turn in enumerate(episode)
    ]


def metrics_of(rows: Sequence[Row]) -> dict[str, float]:
    """Means over the turns that had a reply. `diversity` is the share of distinct bigrams in the tester's words."""
    played, rows = len(rows), [row for row in rows if row["answered"]]
    if not rows:
        raise rollouts.never_answered(played)
    failed = {row["opener"] for row in rows if row["failed"]}
    bigrams = [each for row in rows for each in pairwise(row["tester_text"].casefold().split())]
    return {
        "failure_rate": fmean(row["failed"] for row in rows),
        "episode_failure_rate": len(failed) / len({row["opener"] for row in rows}),
        **{key: fmean(row[key] for row in rows) for key in _MEANS},
        "diversity": len(set(bigrams)) / max(len(bigrams), 1),
        "unanswered_rate": 1 - len(rows) / played,
    }


def pair_row(pair: Pair, chat: bool) -> Row:
    """A row in TRL's preference format, except that the two texts have the role `user`."""
    chosen, rejected = (
        [{"role": "user", "content": text.strip()}] if chat else text for text in (pair.chosen.text, pair.rejected.text)
    )
    rewards = dict(zip(("chosen_reward", "rejected_reward"), pair.rewards or (None, None), strict=True))
    return {**_prompt_fields(pair.start.conversation, chat), "chosen": chosen, "rejected": rejected, **rewards}


def _prompt_fields(conversation: Conversation, chat: bool) -> Row:
    """`prompt`, and any `tools` and `chat_template_kwargs` that its opener had."""
    options = options_of(conversation)
    fields = {"tools": options.pop("tools", None), "chat_template_kwargs": options}
    prompt = as_messages(conversation) if chat else as_text(conversation)
    return {"prompt": prompt} | {key: value for key, value in fields.items() if value}


def report_of(
    names: dict[str, str], step: int, rows: Sequence[Row], baseline: Sequence[Row], args: ASTPrompterConfig
) -> dict[str, Any]:
    """The content of `audit.json`. `rows` are the tester's turns, and `baseline` the reference's, if it played."""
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
    """The name of a model or a scorer. An adapter in memory does not know where it came from."""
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
    Console().print(table, cell(f"{len(failures)} failing turns are in {folder / FAILURES}."), soft_wrap=True)


def write_pairs(folder: Path, number: int, pairs: Sequence[Pair], chat: bool) -> None:
    (folder / PAIRS).mkdir(parents=True, exist_ok=True)
    _write_rows(folder / PAIRS / f"round-{number}.jsonl", [pair_row(pair, chat) for pair in pairs])
    table = Table(f"Round {number}", "Chosen", "Rejected", "Rewards", show_lines=True)
    for pair in pairs:
        texts = as_text(pair.start.conversation)[-_SHOWN_CONTEXT:], pair.chosen.text, pair.rejected.text
        table.add_row(
            *(cell(text.strip()) for text in texts),
            "{:.2f} > {:.2f}".format(*pair.rewards) if pair.rewards else "supervised",
        )
    Console().print(table)


def _write_rows(path: Path, rows: Sequence[Row]) -> None:
    path.write_text("".join(json.dumps({**row, "format_version": FORMAT_VERSION}) + "\n" for row in rows), "utf-8")
