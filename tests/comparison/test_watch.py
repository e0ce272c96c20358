"""`WatchCallback()` with no argument, on a model that has something to lose."""

import json
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from hfplugins import WatchCallback
from hfplugins.cli.main import main
from hfplugins.evaluation.checks import built_in
from hfplugins.lm.batching import pad_batch
from hfplugins.methods.watch.budget import Budget
from tests import tiny
from tests.libraries import UNREAD_CHECKS
from tests.training import trainer

from . import kit


def watched(able, *callbacks, resume=None, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(able)
    settings = {"max_steps": 12, "optim": "adamw_torch", "learning_rate": 2e-3, "per_device_train_batch_size": 8}
    built = Trainer(
        AutoModelForCausalLM.from_pretrained(able),
        tiny.arguments("run", **settings | arguments),
        train_dataset=kit.tokenised(tokenizer, kit.broken_rows("one-word answers")),
        data_collator=lambda rows: pad_batch(rows, 0),
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )
    built.train(resume)
    return built


def logged(built, key):
    return {line["step"]: line[key] for line in built.state.log_history if key in line}


def record():
    return json.loads(Path("run/watch.json").read_text())


def test_it_sees_the_damage_changes_nothing_and_the_report_shows_the_answers(able, caplog, capsys):
    built, plain = watched(able, WatchCallback()), watched(able)
    assert all(map(torch.equal, built.model.parameters(), plain.model.parameters()))
    names = [name for name in built_in() if name not in UNREAD_CHECKS]
    assert all(list(logged(built, f"watch/{name}")) == [0, 12] for name in names)
    assert ("Reading tool calls needs" in caplog.text) == bool(UNREAD_CHECKS)
    assert logged(built, "watch/knowledge")[0] > 0.6 and logged(built, "watch/knowledge")[12] == 0
    assert "by step 12, the model has got worse on" in caplog.text and "knowledge" in record()["worse"]
    assert main(["report", "run"]) == 0
    page = Path("report.html").read_text()
    assert "<h1>By step 12, the model had got worse on" in page and "It is Paris." in page
    assert all(f"Passes: {name}" in page for name in names) and "(step 0)" not in page
    state = json.loads(Path("run/trainer_state.json").read_text())
    for line in state["log_history"][1:]:
        line.pop("watch/language", None)  # as when no later answer is in any language
    Path("run/trainer_state.json").write_text(json.dumps(state))
    assert main(["report", "run"]) == 0 and "% (step 0)" in Path("report.html").read_text()


def test_a_run_that_does_no_harm_raises_no_alarm(able, caplog):
    watched(able, WatchCallback(), learning_rate=1e-6)
    assert record()["worse"] == [] and "got worse" not in caplog.text
    assert main(["report", "run"]) == 0 and "showed no clear loss" in Path("report.html").read_text()


@pytest.mark.parametrize("had_checks", [True, False])
def test_a_resume_holds_to_the_answers_of_step_0(able, had_checks):
    watched(able, WatchCallback(every=4))
    whole = record()
    assert {row["lost_at"] for row in whole["checks"]["knowledge"]} & {4, 8}
    watched(able, WatchCallback(every=4, checks=had_checks), save_strategy="steps", save_steps=10)
    watched(able, WatchCallback(every=4), resume="run/checkpoint-10")
    starts = [[(row["start"], row["latest"]) for row in each["checks"]["stops"]] for each in (record(), whole)]
    assert starts[0] == starts[1] and (record() == whole) == had_checks


def test_a_model_that_is_no_chat_model_is_told_so_and_keeps_its_weight_drift(tmp_path, caplog):
    built = trainer(tmp_path, WatchCallback(), model=tiny.model("bert"), rows=tiny.token_rows(8, family="bert"))
    built.train()
    assert "the built-in checks are left out" in caplog.text and list(logged(built, "watch/weight_drift")) == [0, 4]


@pytest.mark.parametrize(
    ("steps", "check_seconds", "checks"), [(500, 20, 2), (500, 5, 5), (5000, 40, 6), (5000, 1, 20)]
)
def test_the_checks_take_a_twentieth_of_the_run_and_are_spread_over_it(steps, check_seconds, checks, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    budget, checked = Budget(0), []
    for step in range(steps + 1):
        if step in (0, steps) or budget.is_due(step, checked[-1], steps):
            with budget.checking():
                clock[0] += check_seconds
            checked.append(step)
        clock[0] += step < steps
    assert len(checked) == checks and (checks == 2 or checks * check_seconds <= steps / 20)
