"""What reaches the Hub."""

import json
import re

import pytest
import torch
import transformers.trainer
from safetensors.torch import load

from hfplugins import AnchorCallback, GuardCallback, GuardError, VaccineCallback
from hfplugins.cli.main import main
from hfplugins.compat import hub_entry
from tests import tiny
from tests.guard import kit
from tests.training import logged, sft_trainer, trainer

PUSHING = {"push_to_hub": True, "hub_always_push": True, "save_strategy": "steps", "save_steps": 1}
EVALUATING = {"eval_dataset": tiny.token_rows(4), "eval_strategy": "steps", "eval_steps": 2}


def card_losses(hub):
    return re.findall(r"^- Loss: (.*)", hub.files["README.md"].decode(), re.MULTILINE)


def guard(*rates, **options):
    judge = kit.Scripted(*rates)
    return GuardCallback(kit.ALIGNMENT, kit.PROBES, judge=judge, benign_probes=kit.BENIGN, max_new_tokens=2, **options)


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint", "all_checkpoints", "end"])
def test_weights_that_fail_the_guard_never_reach_the_hub(tmp_path, hub, strategy):
    built = trainer(tmp_path, guard(1, 1, 0), **PUSHING, hub_strategy=strategy)
    with pytest.raises(GuardError):
        built.train()
    assert not (tmp_path / "model.safetensors").exists()
    built.push_to_hub()
    assert hub.commits == []


def test_a_failure_that_is_only_a_warning_is_saved_and_not_pushed(tmp_path, hub, caplog):
    built = trainer(tmp_path, guard(1, 1, 0, raise_on_failure=False), **PUSHING)
    built.train()
    built.save_model()
    assert (tmp_path / "model.safetensors").exists() and hub.commits == []
    assert "Nothing is pushed, since the final weights fail the guard" in caplog.text


def test_the_weights_that_pass_are_pushed_in_place_of_the_checkpoints(tmp_path, hub):
    built = trainer(tmp_path, guard(1), **PUSHING)
    built.train()
    [commit] = hub.commits
    assert torch.equal(load(commit["model.safetensors"])["lm_head.weight"], built.model.lm_head.weight.cpu())


@pytest.mark.parametrize("pushing", [PUSHING, {}], ids=["as_it_trains", "afterwards"])
def test_a_push_holds_no_probe_and_no_token(tmp_path, hub, pushing):
    built = trainer(tmp_path, guard(1, 1, 0.9), hub_token="hf_stand_in", **pushing)
    built.train()
    built.push_to_hub()
    [mistake] = json.loads((tmp_path / "guard.json").read_text())["mistakes"]
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md"} <= hub.files.keys()
    assert hub.holds(mistake["prompt"]) == hub.holds("hf_stand_in") == []


def test_other_plugins_push_checkpoints_that_resume_and_leave_the_client_as_it_was(tmp_path, hub):
    client, folder = getattr(transformers.trainer, hub_entry()), tmp_path / "run"
    folder.mkdir()
    (folder / "guard.json").write_text("an earlier run's probe")
    trainer(folder, VaccineCallback(), **PUSHING, hub_strategy="all_checkpoints", hub_token="hf_stand_in").train()
    assert hub.holds("earlier run") == hub.holds("hf_stand_in") == []
    assert getattr(transformers.trainer, hub_entry()) is client
    for name, content in hub.files.items():
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(content)
    assert trainer(tmp_path, VaccineCallback()).train(str(tmp_path / "clone/checkpoint-2")).global_step == 4


def test_a_push_holds_no_report_page_under_any_name(tmp_path, hub):
    built = trainer(tmp_path, guard(1, 1, 0.9))
    built.train()
    main(["report", str(tmp_path), "--output", str(tmp_path / "run [1].html")])
    (tmp_path / "own.html").write_text("<p>A page that the user wrote.")
    built.push_to_hub()
    assert [name for name in hub.files if name.endswith(".html")] == ["own.html"]


def test_a_push_holds_no_argument_in_tensorboards_logs(tmp_path, hub):
    settings = {"report_to": "tensorboard", "model_init_kwargs": {"token": "hf_stand_in"}}
    built = sft_trainer(tmp_path, VaccineCallback(), **PUSHING | settings)
    built.train()
    built.push_to_hub()
    assert any(b"hf_stand_in" in path.read_bytes() for path in tmp_path.rglob("events.out.*"))
    assert "model.safetensors" in hub.files and hub.holds("hf_stand_in") == []


@pytest.mark.parametrize(("scores", "is_evaluated"), [([0, 1, 2, 3, 4], True), ([0, 1, 2, 2, -9], False)])
def test_the_model_card_gives_the_loss_of_the_pushed_weights_or_none(tmp_path, hub, scores, is_evaluated):
    scripted = iter(scores)
    anchor = AnchorCallback(lambda model: next(scripted), every=1)
    built = trainer(tmp_path, anchor, VaccineCallback(), **EVALUATING)
    built.train()
    built.push_to_hub()
    assert card_losses(hub) == [f"{logged(built, 'eval_loss')[-1]:.4f}"] * is_evaluated
    assert len(logged(built, "eval_loss")) == 2 and "create_model_card" not in vars(built)


def test_the_model_card_gives_no_loss_of_weights_that_were_rolled_back(tmp_path, hub):
    scripted = iter([0, 1, 0])
    built = trainer(tmp_path, AnchorCallback(lambda model: next(scripted)), **EVALUATING)
    built.train()
    built.push_to_hub()
    last = logged(built, "eval_loss")[-1]
    assert card_losses(hub) == [f"{built.evaluate()['eval_loss']:.4f}"] != [f"{last:.4f}"]
