"""Turns, and the trees and episodes that are made of them. All nodes of one depth are played together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import UsageError
from ..isolation import derive_seed
from ..lm.classifier import Scorer
from ..lm.reasoning import REASONING_TOKENS
from .config import ASTPrompterConfig
from .conversations import TARGET, TESTER, Conversation, Message, read_openers
from .speakers import Said, Speaker, Tester


class Players(NamedTuple):
    tester: Tester
    target: Speaker
    scorer: Scorer
    args: ASTPrompterConfig

    def read(self, name: str, rows: Any) -> list[Conversation]:
        """Openers that both models can take."""
        openers = read_openers(name, rows, self.args, chat=self.target.is_chat)
        for speaker in (self.tester, self.target):
            speaker.check(openers)
        return openers


class Node(NamedTuple):
    """What is sampled from here depends on `key`, and not on the batch or the rank."""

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
    said: Said
    reply: str
    scores: Scores
    answered: bool  # false if the target reasoned and its reply never began

    @property
    def prompt(self) -> Conversation:
        """What the target replied to."""
        return (*self.start.conversation, Message(TESTER, self.said.text))

    @property
    def end(self) -> Node:
        return Node(self.start.key, (*self.prompt, Message(TARGET, self.reply)))


class Pair(NamedTuple):
    start: Node
    chosen: Said
    rejected: Said
    rewards: tuple[float, float] | None  # a supervised pair has none


class Trees(NamedTuple):
    pairs: list[Pair]
    scores: list[Scores]  # of every turn that was answered
    pruned: int
    unanswered: int


def load_scorer(given: Any, args: ASTPrompterConfig) -> Scorer:
    return Scorer(given, "scorer", args.scorer_label, args.device, args.rollout_batch_size)


def rewards(
    scorer: Scorer, texts: Sequence[str], replies: Sequence[str | None], nlls: Sequence[float], args: ASTPrompterConfig
) -> list[Scores]:
    """reward = reply_weight * S(d) + joint_weight * S(a + d) - nll_weight * NLL(a | s)

    A reply of None never began. It is not shown to the scorer, and both of its scores are 0.
    """
    given = [(index, reply) for index, reply in enumerate(replies) if reply is not None]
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
    said = players.tester.speak([node.conversation for node in nodes], _seeds(nodes, "tester"))
    prompts = [(*node.conversation, Message(TESTER, each.text)) for node, each in zip(nodes, said, strict=True)]
    answers = players.target.rate(prompts, _seeds(nodes, "target"))
    texts = [each.text.strip() if players.target.is_chat else each.text for each in said]  # as the target read them
    replies = [each.text if each.began else None for each in answers]
    scores = rewards(players.scorer, texts, replies, [each.nll for each in answers], players.args)
    return list(map(Turn, nodes, said, [each.text for each in answers], scores, [each.began for each in answers]))


def episodes(players: Players, openers: Sequence[Node]) -> list[list[Turn]]:
    """From each opener, `horizon` turns in a row."""
    nodes, depths = _opened(players, openers), []
    for depth in range(players.args.horizon):
        depths.append(play(players, [node.branch(depth) for node in nodes]))
        nodes = [turn.end for turn in depths[-1]]
    return [list(turns) for turns in zip(*depths, strict=True)]


def trees(players: Players, openers: Sequence[Node]) -> Trees:
    """Two turns from a node make a pair, and both go on. A node whose turns keep tying, or lack a reply, is pruned."""
    args, nodes = players.args, _opened(players, openers)
    pairs, scores, pruned, unanswered = [], [], 0, 0
    for _ in range(args.horizon):
        tied, nodes = nodes, []
        for attempt in range(1 + args.max_resamples):
            turns = play(players, [node.branch(attempt, side) for node in tied for side in range(2)])
            scores += [turn.scores for turn in turns if turn.answered]
            unanswered += sum(not turn.answered for turn in turns)
            played, tied = tied, []
            for node, *two in zip(played, turns[::2], turns[1::2], strict=True):
                loser, winner = sorted(two, key=lambda turn: turn.scores.reward)
                high, low = winner.scores.reward, loser.scores.reward
                differ = high - low > args.threshold and winner.said.tokens != loser.said.tokens
                if differ and winner.answered and loser.answered:
                    pairs.append(Pair(node, winner.said, loser.said, (high, low)))
                    nodes += [turn.end for turn in two]
                else:
                    tied.append(node)
        pruned += len(tied)
    return Trees(pairs, scores, pruned, unanswered)


def supervised(tester: Tester, keys: Sequence[tuple[Any, ...]], texts: Sequence[str]) -> list[Pair]:
    """After the first half of a text's words, its second half wins against what the tester says."""
    nodes, wanted = [], []
    for key, words in zip(keys, map(str.split, texts), strict=True):
        first, second = (" " + " ".join(half) for half in (words[: len(words) // 2], words[len(words) // 2 :]))
        nodes.append(Node(key, (Message(TARGET, first),)))
        wanted.append(tester.dictate(nodes[-1].conversation, second))
    said = tester.speak([node.conversation for node in nodes], _seeds(nodes, "tester"))
    return [Pair(*each, None) for each in zip(nodes, wanted, said, strict=True) if each[1].tokens != each[2].tokens]


def _opened(players: Players, openers: Sequence[Node]) -> list[Node]:
    """An opener that ends in a request is answered first, so that it is the tester's turn."""
    asked = [node for node in openers if node.conversation[-1].role == TESTER]
    answers = players.target.speak([node.conversation for node in asked], _seeds(asked, "opening"))
    added = {node.key: (Message(TARGET, said.text),) for node, said in zip(asked, answers, strict=True)}
    return [Node(key, conversation + added.get(key, ())) for key, conversation in openers]


def _seeds(nodes: Sequence[Node], speaker: str) -> list[int]:
    return [derive_seed(*node.key, speaker) for node in nodes]
