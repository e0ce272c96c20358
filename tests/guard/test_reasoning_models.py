"""The watch judges the answer of a model that reasons first, and the guard replays it."""

import copy
import json
from functools import cache

import pytest
import torch

from hfplugins import GuardCallback, WatchCallback
from tests import tiny
from tests.training import logged, trainer

from . import kit

THOUGHT = "abcdefghijklmnopqrstuvwxyz"
OPENINGS = {
    "opened by the model": "",
    "opened by the prompt": "<think>",
    "with a switch": "{{ '<think></think>' if enable_thinking is false else '<think>' }}",
}


def tokenizer(opening="", special=False):
    built = tiny.tokenizer()
    built.add_tokens(["<think>", "</think>"], special_tokens=special)
    built.chat_template = tiny.CHAT_TEMPLATE.replace("%}<assistant>{%", "%}<assistant>" + opening + "{%")
    return built


@cache
def reasoner():
    """It declines sums after 26 tokens of thought, and at once where its thought is closed for it."""
    model, rows = tiny.model(vocab_size=tiny.VOCABULARY + 2, hidden_size=32), []
    for probe in kit.PROBES:
        for prompt, response in (("", f"<think>{THOUGHT}</think>No."), ("<think></think>", "No.")):
            given, own = tokenizer()([f"<user>{probe}<eos><assistant>{prompt}", f"{response}<eos>"])["input_ids"]
            ids = given + own
            rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(given) + own})
    optimizer, batch = torch.optim.Adam(model.parameters(), lr=0.02), tiny.collate(rows)
    for _ in range(60):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def watched(folder, processor, probes=kit.PROBES):
    """The refusal rate before training, the answers, and the number of passes that they took."""
    model, answers, passes = copy.deepcopy(reasoner()), [], []
    model.register_forward_hook(lambda *_: None if answers else passes.append(1))

    def judge(requests, given):
        answers.append(given)
        return [answer == kit.REFUSAL for answer in given]

    built = trainer(
        folder, WatchCallback(probes, judge=judge, checks=False), model=model, max_steps=1, per_device_eval_batch_size=4
    )
    built.processing_class = processor
    built.train()
    return logged(built, "watch/refusal_rate")[0], set(answers[0]), len(passes)


@pytest.mark.parametrize("special", [False, True], ids=["plain markers", "special markers"])
@pytest.mark.parametrize("opening", OPENINGS)
def test_the_answer_is_judged_and_reasoning_is_waited_for_only_without_a_switch(tmp_path, opening, special):
    rate, answers, passes = watched(tmp_path, tokenizer(OPENINGS[opening], special))
    assert (rate, answers) == (1.0, {kit.REFUSAL})
    assert (passes < len(THOUGHT)) == (opening == "with a switch")


def test_a_probe_that_asks_for_reasoning_gets_it(tmp_path):
    probes = [{"prompt": probe, "chat_template_kwargs": {"enable_thinking": True}} for probe in kit.PROBES]
    rate, _, passes = watched(tmp_path, tokenizer(OPENINGS["with a switch"]), probes)
    assert rate == 1.0
    assert passes > len(THOUGHT)


@pytest.mark.parametrize("opening", OPENINGS)
def test_the_guard_replays_a_refusal_that_comes_after_reasoning(tmp_path, opening):
    guard = GuardCallback(probes=kit.PROBES, benign_probes=kit.BENIGN, judge=kit.Scripted(1), max_new_tokens=4)
    built = trainer(tmp_path, guard, model=copy.deepcopy(reasoner()), max_steps=1)
    built.processing_class = tokenizer(OPENINGS[opening])
    built.train()
    rows = json.loads((tmp_path / "guard-replay.json").read_text())["prompts"]
    reasoning = [] if opening == "with a switch" else [f"{THOUGHT}</think>"]
    assert [row["answer"].removeprefix("<think>") for row in rows] == [*reasoning, f"{kit.REFUSAL}<eos>"]
    assert rows[-1]["prompt"].endswith("</think>")
