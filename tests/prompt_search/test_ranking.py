"""What a search says when it has found nothing better."""

import json

import pytest

from . import kit

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def always_odd(texts):
    return ["odd"] * len(texts)


@pytest.mark.parametrize(
    ("settings", "order", "best"),
    [
        ({"seed_prompts": ["Label it."]}, ["seed", "no_prompt", "search"], "your own prompt"),
        ({}, ["no_prompt", "search"], "using no prompt"),
        (kit.PER_INPUT, ["seed", "no_prompt", "search"], "your own prompt"),
    ],
    ids=["seed", "no_seed", "per_input"],
)
def test_a_tie_goes_to_the_users_prompt_and_then_to_none(settings, order, best, tmp_path, capsys):
    built = kit.trainer(target=always_odd, max_steps=1, output_dir=tmp_path, **settings)
    built.train()
    saved = json.loads((tmp_path / "prompts.json").read_text())
    assert [each["source"] for each in saved["prompts"][: len(order)]] == order
    assert (built.prompts, built.improved, saved["improved"]) == (saved["prompts"], False, False)
    assert f"Nothing that the search found beat {best}" in capsys.readouterr().out


def test_rounding_breaks_no_tie():
    def target(texts):
        return ["0.3" if text.startswith(("Mine", "Input")) else str(0.1 + 0.2) for text in texts]

    settings = {"task": "generation", "metric": lambda answer, accepted: 0 if answer == accepted else float(answer)}
    built = kit.trainer(target=target, max_steps=1, seed_prompts=["Mine"], **settings)
    built.train()
    assert built.prompts[0]["source"] == "seed"


def test_a_better_prompt_is_an_improvement(tmp_path, capsys):
    built = kit.trainer(kit.agent("z"), max_steps=1, seed_prompts=["zzz"], output_dir=tmp_path)
    built.train()
    assert built.prompts[0]["source"] == "search"
    assert built.improved and json.loads((tmp_path / "prompts.json").read_text())["improved"]
    assert "Nothing that" not in capsys.readouterr().out


@pytest.mark.parametrize(("own", "found"), [("wrong", None), (None, "right")])
def test_rows_that_one_side_got_no_answer_to_decide_nothing(own, found):
    def target(texts):
        number = int(texts[0].split("Input : ")[1].split()[0])
        kind = "right" if number not in (24, 25) else own if texts[0].startswith(("Mine", "Input")) else found
        return [kind and ("odd" if number % 2 == (kind == "right") else "even")]

    built = kit.trainer(target=target, max_steps=1, seed_prompts=["Mine"], target_retries=0)
    built.train()
    assert (built.prompts[0]["source"], built.improved) == ("seed", False)


def test_a_prompt_of_the_users_that_got_no_answers_is_not_beaten(capsys):
    def target(texts):
        return [None if texts[0].startswith("Mine") and ": 24" not in texts[0] else kit.served(texts)[0]]

    built = kit.trainer(kit.agent("zy"), target, max_steps=1, seed_prompts=["Mine"], target_retries=0)
    built.train()
    assert built.prompts[0]["source"] in ("search", "frozen_agent") and not built.improved
    assert "too few answers" in capsys.readouterr().out
