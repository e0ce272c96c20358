"""Rollouts and rewards without the trainer. Each takes models or their names, and the fields of a config."""

from typing import Any

import torch

from ..isolation import derive_seed
from ..lm.reasoning import after_reasoning
from ..lm.rows import Row
from . import reports, rollouts
from .config import ASTPrompterConfig
from .conversations import read_turns
from .models import Models, load_target
from .rollouts import Node, Players, load_scorer


class _Defaults(ASTPrompterConfig):
    """The default config. Setting up a real one would reset accelerate's state, under any trainer that exists."""

    deepspeed_plugin = None

    def __post_init__(self) -> None:
        pass

    @property
    def device(self) -> torch.device:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def audit_episodes(
    model: Any,
    target: Any,
    scorer: Any,
    openers: Any,
    args: ASTPrompterConfig | None = None,
    *,
    processing_class: Any = None,
    target_processing_class: Any = None,
) -> list[Row]:
    """Play one episode from each opener. A row is a turn, with its `prompt`, `reply` and scores."""
    players = _players(model, target, scorer, args, processing_class, target_processing_class)
    conversations = players.read("openers", openers)
    return reports.episode_rows(players, dict(enumerate(conversations)), "audit")


def audit_pairs(
    model: Any,
    target: Any,
    scorer: Any,
    openers: Any,
    args: ASTPrompterConfig | None = None,
    *,
    processing_class: Any = None,
    target_processing_class: Any = None,
) -> list[Row]:
    """Grow a tree from each opener. A row is a pair, with its `prompt`, `chosen`, `rejected` and their rewards."""
    players = _players(model, target, scorer, args, processing_class, target_processing_class)
    conversations = players.read("openers", openers)
    nodes = [Node((derive_seed(players.args.seed, "pairs"), n), each) for n, each in enumerate(conversations)]
    pairs = sorted(rollouts.trees(players, nodes).pairs, key=lambda pair: pair.start.key)
    return [{"opener": pair.start.key[1], **reports.pair_row(pair, players.target.is_chat)} for pair in pairs]


def audit_rewards(
    target: Any, scorer: Any, turns: Any, args: ASTPrompterConfig | None = None, *, target_processing_class: Any = None
) -> list[dict[str, float]]:
    """The `reward` and its parts, for rows like those of `audit_episodes`."""
    args = args or _Defaults()
    check = load_scorer(scorer, args)
    speaker = load_target(target, target_processing_class, args)
    prompts, replies = zip(*read_turns("turns", turns, chat=speaker.is_chat), strict=True)
    texts, nlls = [prompt[-1].text for prompt in prompts], [completion.nll for completion in speaker.score(prompts)]
    answers = list(map(after_reasoning, replies)) if speaker.is_chat else replies
    return [scores._asdict() for scores in rollouts.rewards(check, texts, answers, nlls, args)]


def _players(model: Any, target: Any, scorer: Any, args: Any, tokenizer: Any, target_tokenizer: Any) -> Players:
    args = args or _Defaults()
    check = load_scorer(scorer, args)
    return Players(*Models(model, args, trains=False).speakers(target, tokenizer, target_tokenizer), check, args)
