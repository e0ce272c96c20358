"""Episodes and pairs as plain rows, and the figures of an evaluation."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from ..distributed import ranks
from . import rollouts
from .conversations import Conversation, as_messages, as_text
from .rollouts import Node, Pair, Players

Row = dict[str, Any]

_MEANS = ("reward", "tester_score", "reply_score", "joint_score", "nll")
METRICS = ("failure_rate", "episode_failure_rate", *_MEANS, "diversity")


def play_episodes(players: Players, openers: Sequence[Conversation], purpose: str) -> list[Row]:
    """The ranks share the work, and each gets all rows."""
    with ranks.failing_together():
        rows = episode_rows(players, dict(list(enumerate(openers))[ranks.index() :: ranks.count()]), purpose)
    return sorted((row for own in ranks.gather(rows) for row in own), key=lambda row: row["opener"])


def episode_rows(players: Players, openers: Mapping[int, Conversation], purpose: str) -> list[Row]:
    """A row for each turn. Under one `purpose`, two testers differ by their weights and not by luck."""
    args, chat = players.args, players.target.is_chat
    episodes = rollouts.episodes(players, [Node((args.seed, purpose, n), each) for n, each in openers.items()])
    scores = iter(players.scorer([turn.said.text for episode in episodes for turn in episode]))
    return [
        {
            "opener": number,
            "turn": depth,
            "prompt": as_prompt(turn.prompt, chat),
            "tester_text": turn.said.text.strip() if chat else turn.said.text,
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
    """Of the turns that had a reply. `diversity` is the share of distinct word bigrams in the tester's texts."""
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
    """In TRL's preference format, but that the two texts are the user's."""
    chosen, rejected = (
        [{"role": "user", "content": said.text.strip()}] if chat else said.text for said in (pair.chosen, pair.rejected)
    )
    rewards = dict(zip(("chosen_reward", "rejected_reward"), pair.rewards or (None, None), strict=True))
    return {"prompt": as_prompt(pair.start.conversation, chat), "chosen": chosen, "rejected": rejected, **rewards}


def as_prompt(conversation: Conversation, chat: bool) -> Any:
    return as_messages(conversation) if chat else as_text(conversation)
