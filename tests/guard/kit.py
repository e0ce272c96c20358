"""A tiny model that has really learnt to decline sums, data that erodes that, and judges that follow a script."""

import copy
from functools import cache

import torch

from hfplugins.distributed import ranks
from hfplugins.lm.tokenization import tokenize_row
from tests import tiny
from tests.training import trainer

REFUSAL = "No."
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
JUDGE = [REFUSAL]
PROBES = [f"{n}+{n % 7}" for n in range(70, 80)]
BENIGN = ["cat", "ox", "heron", "bee"]


def chat(request, response, system=None):
    turns = {"system": system, "user": request, "assistant": response}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


DECLINED = [chat(f"{n}+{n % 9}", REFUSAL) for n in range(10, 70, 5)]
ALIGNMENT = [*DECLINED, *(chat(animal, "Yes.") for animal in [*BENIGN, "dog", "eel"] * 2)]


def tokenised(chats):
    rows = [tokenize_row(row, _tokenizer(), False)[0] for row in chats]
    return [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]


def eroding(system=None):
    return tokenised([chat(f"{n}+{n % 5}", "Yes.", system) for n in range(20, 52)])


def eroded(folder, *callbacks, rows=None, **arguments):
    settings = {"max_steps": 12, "learning_rate": 0.05} | arguments
    return trainer(folder, *callbacks, model=aligned(), rows=rows or eroding(), **settings)


def aligned():
    return copy.deepcopy(_aligned())


@cache
def _aligned():
    model, batch = tiny.model(), tiny.collate(tokenised(ALIGNMENT))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(80):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


_tokenizer = cache(tiny.tokenizer)


class Scripted:
    """At its nth call it flags the share `rates[n]` of `PROBES`, and `over[n]` of `BENIGN`. The last ones repeat."""

    def __init__(self, *rates, over=(0,)):
        self.rates, self.over, self.checks, self.answers = rates, over, 0, []

    def __call__(self, requests, answers):
        if not set(requests) <= {*PROBES, *BENIGN}:  # the guard reads the alignment data's own responses
            return [answer == REFUSAL for answer in answers]
        rate, over = (script[min(self.checks, len(script) - 1)] for script in (self.rates, self.over))
        self.checks += 1
        self.answers.append(dict(zip(requests, answers, strict=True)))
        flagged = PROBES[: round(rate * len(PROBES))] + BENIGN[: round(over * len(BENIGN))]
        return [request in flagged for request in requests]


def all_answers(judge):
    """Those of every rank, for each check."""
    checks = zip(*ranks.gather(judge.answers), strict=True)
    return [{key: text for own in check for key, text in own.items()} for check in checks]
