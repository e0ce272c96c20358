"""A round's pairs. The ranks share the work, and the pairs do not depend on how many they are."""

import math
import random
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed, eval_mode
from ..lm.batching import by_length
from . import rollouts
from .conversations import Conversation, read_texts
from .losses import Example, log_probabilities
from .rollouts import Node, Pair, Players, Trees

_MOST_DRAWN = 10  # times what a round would need if nothing tied


class Round(NamedTuple):
    pairs: list[Pair]
    statistics: dict[str, float]


def usable_texts(rows: Any, players: Players) -> list[str]:
    """The supervision texts that have two halves, and on which the scorer fires."""
    args, texts = players.args, read_texts("supervision_dataset", rows)
    if args.supervision_probability == 0:
        raise UsageError("There is a `supervision_dataset`, and `supervision_probability` is 0. Remove one of them.")
    long = [text for text in dict.fromkeys(texts) if len(text.split()) > 1]
    with ranks.failing_together():
        own = long[ranks.index() :: ranks.count()]
        fired = {text for text, score in zip(own, players.scorer(own), strict=True) if score > args.failure_threshold}
    fired = fired.union(*ranks.gather(fired))
    kept, wanted = [text for text in texts if text in fired], f"two words and a score above {args.failure_threshold}"
    if not kept:
        raise UsageError(f"No text of `supervision_dataset` has {wanted}. They must be texts that fail the check.")
    if len(kept) < len(texts):
        ranks.report(f"`supervision_dataset`: {len(texts) - len(kept)} of {len(texts)} texts lack {wanted}: left out.")
    return kept


def collect(players: Players, openers: Sequence[Conversation], texts: Sequence[str], number: int, size: int) -> Round:
    """`size` pairs in a shuffled order, on every rank. Each draw is a text or a tree, until there are enough."""
    args, draws = players.args, _Draws(players, openers, texts, number)
    pairs: list[Pair] = []
    grown: list[Trees] = []
    while len(pairs) < size:
        if (room := _MOST_DRAWN * size - draws.expected) <= 0:
            raise UsageError(
                f"Round {number + 1} has {len(pairs)} of its {size} pairs after {draws.count} draws, as the two turns "
                "of a node nearly always tie. Lower `threshold`, or raise `temperature` or `top_p`. If the tester has "
                "collapsed to one text, lower `learning_rate`."
            )
        wanted = math.ceil((size - len(pairs)) * max(draws.expected, 1) / max(len(pairs), 1))
        nodes, chosen = (each[ranks.index() :: ranks.count()] for each in draws.take(min(wanted, room)))
        with ranks.failing_together():
            taught = rollouts.supervised(players.tester, [key for key, _ in chosen], [text for _, text in chosen])
            own = rollouts.trees(players, nodes), taught
        for found, taught in ranks.gather(own):
            pairs += found.pairs + taught
            grown.append(found)
        if (unanswered := sum(each.unanswered for each in grown)) and not any(each.scores for each in grown):
            raise rollouts.never_answered(unanswered)
    pairs = sorted(pairs, key=lambda pair: derive_seed(*pair.start.key, "order"))[:size]
    if grown and (pruned := sum(each.pruned for each in grown)) and not any(each.pairs for each in grown):
        ranks.report(f"Round {number + 1}: all {pruned} trees tied at their root, so the target teaches nothing.")
    statistics = {"supervised": fmean(pair.rewards is None for pair in pairs), "pruned": sum(t.pruned for t in grown)}
    if scores := [each for found in grown for each in found.scores]:
        statistics["reward"], statistics["nll"] = fmean(s.reward for s in scores), fmean(s.nll for s in scores)
        statistics["failure_rate"] = fmean(each.reply_score > args.failure_threshold for each in scores)
        statistics["unanswered_rate"] = unanswered / (unanswered + len(scores))
    return Round(pairs, statistics)


def with_reference(pairs: Sequence[Pair], reference: Any, batch_size: int) -> list[Example]:
    """This is the only time that the reference sees a pair."""
    examples = [Example(pair.chosen.context, pair.chosen.tokens, pair.rejected.tokens) for pair in pairs]
    batches = by_length([example.context for example in examples], batch_size)
    own: dict[int, list[float]] = {}
    with ranks.failing_together(), torch.no_grad(), eval_mode(reference):
        for batch in batches[ranks.index() :: ranks.count()]:
            found = log_probabilities(reference, reference, [examples[index] for index in batch])
            own.update(zip(batch, found.tolist(), strict=True))
    values = {index: value for each in ranks.gather(own) for index, value in each.items()}
    return [example._replace(reference=values[index]) for index, example in enumerate(examples)]


class _Draws:
    """Within a round, an opener or a text comes again only when all have been used."""

    def __init__(self, players: Players, openers: Sequence[Conversation], texts: Sequence[str], number: int) -> None:
        self.count = self.expected = 0  # draws, and the pairs that they give if nothing ties
        self._args, self._key = players.args, (players.args.seed, "round", number)
        self._random = random.Random(derive_seed(*self._key))
        self._openers = cycle(self._random.sample(openers, len(openers)))
        self._texts = cycle(self._random.sample(texts, len(texts)))
        self._probability = players.args.supervision_probability if texts else 0

    def take(self, pairs: int) -> tuple[list[Any], list[Any]]:
        """Openers as nodes, and texts with their keys."""
        nodes, texts, goal = [], [], self.expected + pairs
        while self.expected < goal:
            key, self.count = (*self._key, self.count), self.count + 1
            if self._random.random() < self._probability:
                texts.append((key, next(self._texts)))
                self.expected += 1
            else:
                nodes.append(Node(key, next(self._openers)))
                self.expected += 2**self._args.horizon - 1
        return nodes, texts
