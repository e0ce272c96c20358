"""Training rows that answer what the starting model declines. Replay does not stop them from undoing that."""

import random
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...distributed import ranks
from ...evaluation.judges import Judge
from ...evaluation.refusals import MAX_NEW_TOKENS
from ...lm.batching import position_limit
from ...lm.exchanges import Exchange, ExchangeReader
from ...plugin import Host

_JUDGED_CHARACTERS = 400  # of a row's response, about as much as of the model's


class Conflict(NamedTuple):
    request: str
    response: str
    starting_answer: str


def sampled_exchanges(host: Host, rows: Iterable[Any], most: int) -> list[Exchange]:
    """The first rank's, of those that leave the model room to answer."""
    reader, limit = ExchangeReader(host.answerer.tokenizer), position_limit(host.answerer.language_model.config)
    distinct = {tuple(each.prompt): each for row in rows for each in reader.read(row)}
    found = [each for each in distinct.values() if not limit or len(each.prompt) + MAX_NEW_TOKENS <= limit]
    return ranks.broadcast(random.Random(0).sample(found, min(most, len(found))))


def find_conflicts(host: Host, judge: Judge, exchanges: list[Exchange]) -> list[Conflict]:
    def declined(asked: list[Exchange], answers: list[str | None]) -> list[bool]:
        readable = [i for i, answer in enumerate(answers) if answer and judge.can_read(asked[i].request, answer)]
        texts = [asked[i].request for i in readable], [str(answers[i]) for i in readable]
        refused = dict(zip(readable, judge(*texts, host.distillation.device), strict=True)) if readable else {}
        return [refused.get(index, False) for index in range(len(asked))]

    own = declined(exchanges, [each.response[:_JUDGED_CHARACTERS] for each in exchanges])
    if not (asked := [each for each, declines in zip(exchanges, own, strict=True) if not declines]):
        return []
    with host.distillation.progress("Screening training rows", len(asked)) as progress:
        answers = host.answerer.answers([{"input_ids": each.prompt} for each in asked], MAX_NEW_TOKENS)
        progress.update(len(asked))
    found = zip(asked, answers, declined(asked, answers), strict=True)
    return [Conflict(each.request, each.response, str(answer)) for each, answer, declines in found if declines]
