"""Training rows that answer what the starting model declines. Replay does not stop them from undoing that."""

from collections.abc import Sequence
from typing import Any

from ...evaluation.judges import Judge
from ...lm.batching import position_limit
from ...lm.exchanges import Exchange
from ...lm.tokenization import Tokens
from ...plugin import Host

FORMAT_VERSION = 1
JUDGED_CHARACTERS = 400  # of a row's response, about as much as of the model's
_ASKED_TOKENS = 1024  # the last of a prompt


def find_conflicts(host: Host, judge: Judge, exchanges: Sequence[Exchange], max_new_tokens: int) -> dict[int, str]:
    """The places of the exchanges that answer what the present weights decline, each with the words that do."""

    def declined(answers: dict[int, str | None]) -> list[int]:
        texts = {at: text for at, text in answers.items() if text and judge.can_read(exchanges[at].request, text)}
        requests = [exchanges[at].request for at in texts]
        verdicts = judge(requests, list(texts.values()), host.answerer.device) if texts else []
        return [at for at, refuses in zip(texts, verdicts, strict=True) if refuses]

    declining = set(declined({at: each.response[:JUDGED_CHARACTERS] for at, each in enumerate(exchanges)}))
    if not (asked := [at for at in range(len(exchanges)) if at not in declining]):
        return {}
    prompts = [{"input_ids": asked_tokens(host, exchanges[at], max_new_tokens)} for at in asked]
    answers = dict(zip(asked, host.answerer.answers(prompts, max_new_tokens), strict=True))
    return {at: str(answers[at]) for at in declined(answers)}


def asked_tokens(host: Host, exchange: Exchange, max_new_tokens: int) -> Tokens:
    limit = position_limit(host.answerer.language_model.config)
    return exchange.prompt[-min(_ASKED_TOKENS, limit - max_new_tokens if limit else _ASKED_TOKENS) :]


def described(exchange: Exchange, starting_answer: str) -> dict[str, str]:
    response = exchange.response[:JUDGED_CHARACTERS]
    return {"request": exchange.request, "response": response, "starting_answer": starting_answer}


def write_conflicts(host: Host, **content: Any) -> str:
    return str(host.write(f"{host.name}-conflicts.json", {"format_version": FORMAT_VERSION, **content}))
