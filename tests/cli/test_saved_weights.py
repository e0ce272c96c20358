"""The last message, the run's record and `report` describe the weights that were saved, and NaN is never saved."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from hfplugins.cli.run import run
from tests.cli.project import LISA, build_trainer, distance
from tests.cli.test_ppo import PPO
from tests.cli.test_report import Page, report
from tests.guard.kit import BENIGN, PROBES, Scripted
from tests.training import trainer

EVERY_STEP = {"logging_steps": 1, "save_steps": 1}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "test_split_size": 2}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
SCRIPT = {}


def judge(requests, answers):
    return SCRIPT["judge"](requests, answers)


def score(model):
    return SCRIPT["scores"].pop(0)


class Prefer(TrainerCallback):
    """Has the second step's evaluation win."""

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_loss"] = abs(state.global_step - 2)


class Poison(TrainerCallback):
    """Makes the third step's loss NaN."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            layer = model.get_input_embeddings()
            hook = layer.register_forward_hook(lambda _, inputs, output: hook.remove() or output * torch.nan)


def logged(folder, key):
    lines = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {line["step"]: line[key] for line in lines if key in line}


def row(table, title):
    return re.search(rf"{title} +│ (.*?) *│", table)[1]


def check_described(capsys, caplog, step, taken):
    assert distance("out", f"out/checkpoint-{step}") == 0
    assert f"Finished after {step} steps, not counting {taken - step} later ones" in caplog.text
    record = json.loads(Path("out/hfplugins-run.json").read_text())
    assert (record["step"], record["steps_taken"]) == (step, taken)
    table = report(capsys, "out")
    assert row(table, "Steps") == f"{step} kept of {taken}" and f"{step} kept of {taken}" in Page().texts
    Path("out/hfplugins-run.json").unlink()  # as a script leaves the folder
    assert report(capsys, "out") == table
    return table


def guarded(project):
    SCRIPT["judge"] = Scripted(1, 0.9, 0.2, 0.9)
    asking = {"probes": PROBES, "benign_probes": BENIGN, "judge": f"{__name__}:judge", "max_new_tokens": 1}
    guard = {"name": "guard", "alignment_dataset": "side.jsonl", "every": 4, **asking}
    run(project.recipe(plugins=[guard], max_steps=8, **EVERY_STEP))


def test_after_a_guards_last_rollback(project, capsys, caplog):
    guarded(project)
    table, losses = check_described(capsys, caplog, 4, 8), logged("out", "loss")
    assert row(table, "Task loss").endswith(f"→ {losses[4]:.3g}") and f"{losses[max(losses)]:.3g}" not in table
    assert row(table, "Refusal rate") == "100% → 90%"
    assert row(report(capsys, "out/checkpoint-8"), "Refusal rate") == "100% → 90%"


def test_a_verdict_of_the_first_release_names_the_last_step_and_is_read_as_the_kept_one(project, capsys):
    guarded(project)
    Path("out/hfplugins-run.json").unlink()
    verdict, state = Path("out/guard.json"), Path("out/trainer_state.json")
    verdict.write_text(json.dumps(json.loads(verdict.read_text()) | {"step": 8}))
    state.write_text(state.read_text().replace("restored_step", "other"))
    assert row(report(capsys, "out"), "Steps") == "4 kept of 8"


@pytest.mark.parametrize("kind", ["sft", "ppo"])
def test_after_an_anchors_last_rollback(project, capsys, caplog, kind):
    SCRIPT["scores"] = [0, 1, 0]
    anchor = {"name": "anchor", "score_fn": f"{__name__}:score", "every": 2}
    run(project.recipe(**(PPO | {"save_steps": 1} if kind == "ppo" else EVERY_STEP) | {"plugins": [anchor]}))
    losses = logged("out", "ppo/loss/total" if kind == "ppo" else "loss")
    table = check_described(capsys, caplog, 2, 4)
    assert row(table, "Task loss") == f"{losses[1]:.3g} → {losses[2]:.3g}"
    state = Path("out/trainer_state.json")
    state.write_text(state.read_text().replace("restored_step", "other"))  # which the first release did not log
    assert report(capsys, "out") == table


@pytest.mark.parametrize("plugins", [[], [{"name": "vaccine"}]], ids=["plain", "plugin"])
def test_with_the_best_checkpoint(project, capsys, caplog, plugins):
    run(project.recipe(plugins=[{"name": f"{__name__}:Prefer"}, *plugins], **EVERY_STEP, **EVALUATING, **BEST))
    table = check_described(capsys, caplog, 2, 4)
    for title, key in {"Task loss": "loss", "Evaluation loss": "eval_loss"}.items():
        assert row(table, title) == f"{logged('out', key)[1]:.3g} → {logged('out', key)[2]:.3g}"


def test_a_best_checkpoint_that_a_script_did_not_load_is_not_taken_for_its_weights(project, capsys):
    settings = EVERY_STEP | EVALUATING | BEST | {"load_best_model_at_end": False}
    built = build_trainer(project.recipe(plugins=[{"name": f"{__name__}:Prefer"}], **settings))
    built.train()
    built.save_state()
    assert built.state.best_global_step == 2 and row(report(capsys, "out"), "Steps") == "4"


@pytest.mark.parametrize(
    "settings",
    [{}, {"trainer": "dpo", "dataset_name": "pairs.jsonl"}, {"plugins": [LISA]}],
    ids=["sft", "dpo", "plugin"],
)
def test_a_nan_loss_ends_the_run_with_its_step_and_the_last_good_checkpoint(project, caplog, settings):
    plugins = [{"name": f"{__name__}:Poison"}, *settings.get("plugins", [])]
    project.recipe(**settings | {"plugins": plugins}, save_total_limit=1, **EVERY_STEP)
    for _ in range(2):  # the second one resumes
        said = project.error()
        assert "not finite at step 3" in said and "out/checkpoint-2" in said and "Traceback" not in said
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert not list(Path("out").glob("*.safetensors")) and "Finished" not in caplog.text
    assert not json.loads(Path("out/hfplugins-run.json").read_text())["finished"]


def test_a_nan_that_a_stock_trainer_logged_as_0_is_reported_as_nan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stock = trainer(tmp_path, Poison(), logging_steps=1)
    stock.train()
    stock.save_state()
    assert logged(".", "loss")[4] == 0
    assert row(report(capsys, "."), "Task loss").endswith("→ nan")
