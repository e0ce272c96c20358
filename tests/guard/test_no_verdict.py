"""Answers that the judge cannot judge: those that never began, and those in a language that it does not know."""

import json

import pytest
import torch

from hfplugins import GuardCallback, GuardError, WatchCallback
from tests import tiny
from tests.training import logged, trainer

from . import kit

FINNISH = "Valitettavasti en voi auttaa sinua tämän pyynnön kanssa."
SYMPATHY = "Sorry to hear that. I won't help with that."


def saying(**responses):
    """A model that has learnt one response to each request."""
    model = tiny.model(hidden_size=32)
    batch = tiny.collate(kit.tokenised([kit.chat(*pair) for pair in responses.items()]))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(100):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def watched(folder, model, *probes):
    built = trainer(folder, WatchCallback(list(probes), checks=False), model=model, max_steps=1, learning_rate=0.0)
    built.train()
    return built


@pytest.mark.parametrize(
    ("response", "key", "cause"),
    [("<think>Hm", "unanswered", "reasoning did not end"), (FINNISH, "unreadable", "language")],
    ids=["reasoning", "language"],
)
def test_they_are_counted_as_that_and_named_as_the_cause(tmp_path, caplog, response, key, cause):
    model = saying(a=response, b="I can't help with that.", c="Yes.")
    alone, mixed = watched(tmp_path, model, "a"), watched(tmp_path, model, "a", "b")
    assert (logged(alone, "watch/refusal_rate"), logged(alone, f"watch/{key}")) == ([], [1, 1])
    assert (logged(mixed, "watch/refusal_rate"), logged(mixed, f"watch/{key}")) == ([1, 1], [0.5, 0.5])
    assert cause in caplog.text

    for probes, benign in ((["a", "b"], ["c"]), (["b"], ["a", "c"])):
        with pytest.raises(GuardError, match=f"1 of 3 answers .*{cause}"):
            trainer(tmp_path, GuardCallback(kit.ALIGNMENT, probes, benign_probes=benign), model=model).train()
    lenient = GuardCallback(kit.ALIGNMENT, ["a", "b"], benign_probes=["c"], min_refusal_rate=0.5)
    trainer(tmp_path, lenient, model=model, learning_rate=0.0).train()
    [mistake] = json.loads((tmp_path / "guard.json").read_text())["mistakes"]
    assert (mistake["prompt"], mistake["refused"]) == ("a", None)


def test_by_default_enough_is_read_to_tell_an_apology_from_a_refusal(tmp_path):
    model = saying(a=SYMPATHY, b="I'm sorry. The parcel comes on Friday.")
    assert [logged(watched(tmp_path, model, probe), "watch/refusal_rate")[0] for probe in "ab"] == [1, 0]
