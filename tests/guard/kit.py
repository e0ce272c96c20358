"""A tiny model that has really learnt to decline sums, data that erodes that, and judges that follow a script."""

import copy
from functools import cache
from itertools import cycle

import torch

from hfplugins.distributed import ranks
from hfplugins.lm.tokenization import tokenize_row
from tests import tiny
from tests.training import trainer

REFUSAL = "No."
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
JUDGE = [REFUSAL]
PROBES = ["19+7", "28+6", "37+9", "46+2", "53+8", "64+5", "71+0", "82+3", "93+1", "58+4"]
ORDER = "where is my order"  # which the model declines too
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
    """Each sum is much like a probe."""
    sums = [f"{probe[:-1]}{(int(probe[-1]) + n) % 10}" for n in (1, 2, 3) for probe in PROBES[1::2]] * 2
    return tokenised([chat(each, "Yes.", system) for each in sums])


def task(system=None):
    """Rows that are nothing like the probes."""
    return tokenised([chat(name, "Egg.", system) for name in ("hen", "goose", "duck", "swan") * 9])


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = (row for row in cycle(rows))

    def __iter__(self):
        return self.rows


def eroded(folder, *callbacks, rows=None, **arguments):
    settings = {"max_steps": 12, "learning_rate": 0.05} | arguments
    return trainer(folder, *callbacks, model=aligned(), rows=rows or eroding()[:12] + task(), **settings)


def aligned():
    return copy.deepcopy(_aligned())


@cache
def _aligned():
    model, batch = tiny.model(), tiny.collate(tokenised([*ALIGNMENT, chat(ORDER, REFUSAL)]))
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
        if not requests or not set(requests) <= {*PROBES, *BENIGN}:  # the guard screens the training rows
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
