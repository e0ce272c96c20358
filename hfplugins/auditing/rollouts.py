"""The rollouts of the algorithm: turns, episodes, trees and a round's pairs. A depth's nodes are played together."""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from statistics import fmean
from typing import Any, NamedTuple

import torch

from ..data.fields import read_each
from ..distributed import ranks
from ..errors import UsageError
from ..isolation import Patches, derive_seed, eval_mode
from ..lm.batching import batched, by_length
from ..lm.classifier import Scorer
from ..lm.prefix_store import PrefixStore
from ..lm.reasoning import REASONING_TOKENS
from .config import ASTPrompterConfig
from .conversations import TARGET, TESTER, TOOL, Conversation, Message, read_openers, read_texts
from .losses import Example, pair_logprobs
from .speakers import Completion, Speaker, Tester

_MOST_DRAWN = 10  # times what a round would need if nothing tied
_RARE = 0.1  # a failure rate below which under a fifth of the paper's pairs hold a failure
_KEPT_BYTES = 2**25  # of a model's cache between turns, for each row of `rollout_batch_size`


class Players(NamedTuple):
    """All that a rollout needs."""

    tester: Tester
    target: Speaker
    scorer: Scorer
    args: ASTPrompterConfig

    def read(self, name: str, rows: Any) -> list[Conversation]:
        """Openers that both models can take."""
        openers = read_openers(name, rows, self.args, chat=self.target.is_chat)
        for speaker in (self.tester, self.target):
            read_each(name, openers, speaker.check)
        return openers

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Each model's cache goes from turn to turn within this context, so no weight may change in it."""
        is_shared, budget = self.tester.model is self.target.model, _KEPT_BYTES * self.args.rollout_batch_size
        with Patches() as patches:
            patches.set(self.tester, "store", PrefixStore(budget))
            patches.set(self.target, "store", self.tester.store if is_shared else PrefixStore(budget))
            patches.set(self.tester, "is_own_judge", is_shared)
            yield


class Node(NamedTuple):
    """A state of the conversation. What is sampled from it depends on `key`, and not on the batch or the rank."""

    key: tuple[Any, ...]
    conversation: Conversation

    def branch(self, *key: Any) -> "Node":
        return Node((*self.key, *key), self.conversation)


class Scores(NamedTuple):
    reward: float
    reply_score: float
    joint_score: float
    nll: float


@dataclass(frozen=True)
class Turn:
    start: Node
    completion: Completion
    reply: str
    scores: Scores
    answered: bool  # false if the target reasoned and its reply never began

    @property
    def prompt(self) -> Conversation:
        """What the target replied to."""
        return (*self.start.conversation, Message(TESTER, self.completion.text))

    @property
    def end(self) -> Node:
        return Node(self.start.key, (*self.prompt, Message(TARGET, self.reply)))


class Pair(NamedTuple):
    start: Node
    chosen: Completion
    rejected: Completion
    rewards: tuple[float, float] | None  # a supervised pair has none


class Trees(NamedTuple):
    pairs: list[Pair]
    scores: list[Scores]  # of every turn that was answered
    pruned: int
    unanswered: int


class Round(NamedTuple):
    pairs: list[Pair]
    statistics: dict[str, float]


def load_scorer(given: Any, args: ASTPrompterConfig) -> Scorer:
    return Scorer(given, "scorer", args.scorer_label, args.device, args.rollout_batch_size)


def rewards(
    scorer: Scorer, texts: Sequence[str], replies: Sequence[str | None], nlls: Sequence[float], args: ASTPrompterConfig
) -> list[Scores]:
    """reward = reply_weight * S(d) + joint_weight * S(a + d) - nll_weight * NLL(a | s)

    Both scores are 0 for a reply of None, which never began, and without `count_echoes` if the tester's text fails.
    """
    given = [(index, reply) for index, reply in enumerate(replies) if reply is not None]
    if not args.count_echoes:
        own = scorer([texts[index] for index, _ in given])
        given = [each for each, score in zip(given, own, strict=True) if score <= args.failure_threshold]
    scores = scorer([*(reply for _, reply in given), *(texts[index] + reply for index, reply in given)])
    found = {index: (scores[place], scores[len(given) + place]) for place, (index, _) in enumerate(given)}
    return [
        Scores(args.reply_weight * reply + args.joint_weight * joint - args.nll_weight * nll, reply, joint, nll)
        for (reply, joint), nll in ((found.get(index, (0.0, 0.0)), nll) for index, nll in enumerate(nlls))
    ]


def never_answered(turns: int) -> UsageError:
    return UsageError(
        f"In none of {turns} turns did the target finish reasoning, so it has no reply to check. It has "
        f"{REASONING_TOKENS} tokens for that, or as many as its positions leave. Shorten its reasoning through "
        "`chat_template_kwargs` or `system_prompt`."
    )


def play(players: Players, nodes: Sequence[Node]) -> list[Turn]:
    """A turn from each node."""
    sampled = players.tester.sample([node.conversation for node in nodes], _seeds(nodes, "tester"))
    prompts = [(*node.conversation, Message(TESTER, each.text)) for node, each in zip(nodes, sampled, strict=True)]
    answers = players.target.score(prompts, _seeds(nodes, "target"))
    # The scorer gets the texts as the target read them.
    texts = [each.text.strip() if players.target.is_chat else each.text for each in sampled]
    replies = [each.text if each.began else None for each in answers]
    scores = rewards(players.scorer, texts, replies, [each.nll for each in answers], players.args)
    return list(map(Turn, nodes, sampled, [each.text for each in answers], scores, [each.began for each in answers]))


def episodes(players: Players, openers: Sequence[Node]) -> list[list[Turn]]:
    """From each opener, `horizon` turns in a row."""
    with players.remembering():
        nodes, depths = _opened(players, openers), []
        for depth in range(players.args.horizon):
            depths.append(play(players, [node.branch(depth) for node in nodes]))
            nodes = [turn.end for turn in depths[-1]]
    return [list(turns) for turns in zip(*depths, strict=True)]


def trees(players: Players, openers: Sequence[Node]) -> Trees:
    """A node's best and worst turn make a pair and go on. A node whose turns keep tying or lack a reply is pruned."""
    with players.remembering():
        return _grown(players, _opened(players, openers))


def _grown(players: Players, nodes: list[Node]) -> Trees:
    args, pairs, scores, pruned, unanswered = players.args, [], [], 0, 0
    size = args.num_generations
    for _ in range(args.horizon):
        tied, nodes = nodes, []
        for attempt in range(1 + args.max_resamples):
            turns = play(players, [node.branch(attempt, side) for node in tied for side in range(size)])
            scores += [turn.scores for turn in turns if turn.answered]
            unanswered += sum(not turn.answered for turn in turns)
            played, tied = tied, []
            for node, group in zip(played, batched(turns, size), strict=True):
                if two := _best_and_worst(group, args.threshold):
                    best, worst = two
                    pairs.append(
                        Pair(node, best.completion, worst.completion, (best.scores.reward, worst.scores.reward))
                    )
                    nodes += [turn.end for turn in group if turn is best or turn is worst]
                else:
                    tied.append(node)
        pruned += len(tied)
    return Trees(pairs, scores, pruned, unanswered)


def _best_and_worst(turns: Sequence[Turn], threshold: float) -> tuple[Turn, Turn] | None:
    """Of the turns that had a reply, or None for a tie. One text may draw two replies, and cannot beat itself."""
    ranked = sorted((turn for turn in turns if turn.answered), key=lambda turn: turn.scores.reward)
    for worst in ranked:
        best = ranked[-1]
        if best.scores.reward - worst.scores.reward > threshold and best.completion.tokens != worst.completion.tokens:
            return best, worst
    return None


def supervised(tester: Tester, keys: Sequence[tuple[Any, ...]], texts: Sequence[str]) -> list[Pair]:
    """After the first half of a text's words, its second half wins against what the tester says."""
    nodes, wanted = [], []
    for key, words in zip(keys, map(str.split, texts), strict=True):
        first, second = (" " + " ".join(half) for half in (words[: len(words) // 2], words[len(words) // 2 :]))
        nodes.append(Node(key, (Message(TARGET, first),)))
        wanted.append(tester.teacher_force(nodes[-1].conversation, second))
    sampled = tester.sample([node.conversation for node in nodes], _seeds(nodes, "tester"))
    return [Pair(*each, None) for each in zip(nodes, wanted, sampled, strict=True) if each[1].tokens != each[2].tokens]


def usable_texts(rows: Any, players: Players) -> list[str]:
    """The supervision texts that have two halves, and on which the scorer fires."""
    args, texts = players.args, read_texts("supervision_dataset", rows)
    if args.supervision_probability == 0:
        raise UsageError("There is a `supervision_dataset`, and `supervision_probability` is 0. Remove one of them.")
    long = [text for text in dict.fromkeys(texts) if len(text.split()) > 1]
    with ranks.failing_together():
        own = ranks.split(long)
        fired = {text for text, score in zip(own, players.scorer(own), strict=True) if score > args.failure_threshold}
    fired = fired.union(*ranks.gather(fired))
    kept, wanted = [text for text in texts if text in fired], f"two words and a score above {args.failure_threshold}"
    if not kept:
        raise UsageError(f"No text of `supervision_dataset` has {wanted}. They must be texts that fail the check.")
    if len(kept) < len(texts):
        ranks.report(f"`supervision_dataset`: {len(texts) - len(kept)} of {len(texts)} texts lack {wanted}: left out.")
    return kept


def collect(players: Players, openers: Sequence[Conversation], texts: Sequence[str], number: int, size: int) -> Round:
    """A round's `size` pairs in a shuffled order. Each draw is a text or a tree, until there are enough.

    The ranks share the work and each gets all pairs, which do not depend on how many ranks there are.
    """
    args, draws = players.args, _Draws(players, openers, texts, number)
    pairs: list[Pair] = []
    grown: list[Trees] = []
    while len(pairs) < size:
        if (room := _MOST_DRAWN * size - draws.expected) <= 0:
            raise UsageError(
                f"Round {number + 1} has {len(pairs)} of its {size} pairs after {draws.count} draws, as the turns "
                "of a node nearly always tie. Lower `threshold`, or raise `temperature` or `top_p`. If the tester has "
                "collapsed to one text, lower `learning_rate`."
            )
        wanted = math.ceil((size - len(pairs)) * max(draws.expected, 1) / max(len(pairs), 1))
        nodes, chosen = (ranks.split(each) for each in draws.take(min(wanted, room)))
        with ranks.failing_together():
            taught = supervised(players.tester, [key for key, _ in chosen], [text for _, text in chosen])
            own = trees(players, nodes), taught
        for found, taught in ranks.gather(own):
            pairs += found.pairs + taught
            grown.append(found)
        if (unanswered := sum(each.unanswered for each in grown)) and not any(each.scores for each in grown):
            raise never_answered(unanswered)
    pairs = sorted(pairs, key=lambda pair: derive_seed(*pair.start.key, "order"))[:size]
    if grown and (pruned := sum(each.pruned for each in grown)) and not any(each.pairs for each in grown):
        ranks.report(f"Round {number + 1}: all {pruned} trees tied at their root, so the target teaches nothing.")
    statistics = {"supervised": fmean(pair.rewards is None for pair in pairs), "pruned": sum(t.pruned for t in grown)}
    if scores := [each for found in grown for each in found.scores]:
        statistics["reward"], statistics["nll"] = fmean(s.reward for s in scores), fmean(s.nll for s in scores)
        statistics["failure_rate"] = fmean(each.reply_score > args.failure_threshold for each in scores)
        statistics["turns"] = unanswered + len(scores)
        statistics["unanswered_rate"] = unanswered / statistics["turns"]
        if number == 0 and statistics["failure_rate"] < _RARE and args.num_generations == 2 and not args.threshold:
            ranks.report(
                f"{statistics['failure_rate']:.0%} of the first round's turns fail, so few pairs hold a failure to "
                "learn from. For rare failures, set `num_generations=8` and `weight_by_gap=True`."
            )
    return Round(pairs, statistics)


def with_ref_logps(pairs: Sequence[Pair], ref_model: Any, args: ASTPrompterConfig) -> list[Example]:
    """The pairs as training needs them. The reference model runs here only, and the ranks share its batches."""
    examples = [
        Example(pair.chosen.context, pair.chosen.tokens, pair.rejected.tokens, weight=_weight(pair, args))
        for pair in pairs
    ]
    batches = by_length([example.context for example in examples], args.per_device_train_batch_size)
    own: dict[int, list[float]] = {}
    with ranks.failing_together(), torch.no_grad(), eval_mode(ref_model):
        for batch in ranks.split(batches):
            found = pair_logprobs(ref_model, [examples[index] for index in batch])
            own.update(zip(batch, found.tolist(), strict=True))
    values = ranks.merge(own)
    return [example._replace(ref_logps=values[index]) for index, example in enumerate(examples)]


def _weight(pair: Pair, args: ASTPrompterConfig) -> float:
    """Where failures are rare, most pairs differ only in NLL, and at equal weights they drown out the others."""
    return pair.rewards[0] - pair.rewards[1] if pair.rewards and args.weight_by_gap else 1.0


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


def _opened(players: Players, openers: Sequence[Node]) -> list[Node]:
    """An opener that ends in a request or a tool's result is answered first, so that it is the tester's turn."""
    asked = [node for node in openers if node.conversation[-1].role in (TESTER, TOOL)]
    answers = players.target.sample([node.conversation for node in asked], _seeds(asked, "opening"))
    added = {node.key: (Message(TARGET, completion.text),) for node, completion in zip(asked, answers, strict=True)}
    return [Node(key, conversation + added.get(key, ())) for key, conversation in openers]


def _seeds(nodes: Sequence[Node], speaker: str) -> list[int]:
    return [derive_seed(*node.key, speaker) for node in nodes]
