"""Runs that were stored in format version 1 go on, and end where a run that began today does."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from hfplugins.cli import backends
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT, weights
from tests.cli.test_launch import launch
from tests.prompt_search import kit

from .damage import cut
from .kinds import KINDS, run_folder
from .record import ZERO3


@pytest.fixture
def stored(project, monkeypatch):
    monkeypatch.setattr(backends, "has_accelerator", lambda: False)  # they ran on a CPU, and go on there
    shutil.copytree(Path(__file__).parent / "v1", ".", dirs_exist_ok=True)


def check_resumed(name):
    """Another CPU rounds otherwise, so the measure is how far the steps after the checkpoint went."""
    ours, today = (run_folder(Path(folder)) for folder in (name, "today"))
    folders = ours / "checkpoint-2", ours, today
    start, end, expected = (torch.cat([w.flatten() for _, w in sorted(weights(each).items())]) for each in folders)
    assert (end - expected).norm() < 0.01 * (end - start).norm()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("guard", "stableprompt")])
def test_a_version_1_checkpoint_resumes(stored, caplog, kind):
    run(f"{kind}.yaml")
    assert f"Resuming from {run_folder(Path(kind)) / 'checkpoint-2'}." in caplog.messages
    run(f"{kind}.yaml", ["--output_dir", "today"])
    check_resumed(kind)


def test_a_version_1_search_goes_on_with_its_agent_its_prompts_and_the_calls_that_it_made(stored, caplog):
    """Today's search has other rewards, so it cannot end where that one would have."""
    old = json.loads(Path("stableprompt/checkpoint-2/hfplugins/manifest.json").read_text())["plugins"]["findings"]
    built = run("stableprompt.yaml")
    assert "Resuming from stableprompt/checkpoint-2." in caplog.messages
    findings, (old,) = built._findings, old["values"]
    assert {len(findings.race.outcomes[prompt]) for prompt in old["queue"] | old["frozen_queue"]} == {11}
    assert findings.frozen_queue.keys() == old["frozen_queue"].keys() and next(iter(old["queue"])) in findings.queue
    assert findings.budget.spent > 4 * ((2 + 4) * 11 + 3 * 8)
    assert {int(state["step"]) for state in built._ppo.optimizer.state.values()} == {2 * 4 + 2}  # Adam goes on
    assert [line["step"] for line in built.state.log_history if "anchor/delta" in line] == [2, 4]
    assert kit.logged(built, "objective/kl")[2] != 0  # it is the trained agent


def test_a_version_1_guard_goes_on_from_its_checks_with_its_last_good_weights_as_the_teacher(stored, caplog):
    def verdict():
        return json.loads(Path("guard/guard.json").read_text())

    old = json.loads(Path("guard/checkpoint-2/hfplugins/manifest.json").read_text())["plugins"]["guard"]["values"][0]
    run("guard.yaml")
    whole = verdict()
    assert "Resuming from guard/checkpoint-2." in caplog.messages and "last good weights stand in" in caplog.text
    assert all(
        then.items() <= now.items() for then, now in zip(old["ledger"]["checks"], whole["checks"][:2], strict=True)
    )
    # Its first two steps were on alignment rows.
    assert whole["final"]["refusal_rate"] == 1 and sum(whole["rows"].values()) == 8
    assert whole["steps"]["skipped"][0][0] == 1 and whole["rows"]["skipped"] >= 4
    kept = json.loads(Path("guard/checkpoint-4/hfplugins/manifest.json").read_text())["plugins"]["guard"]
    assert list(kept["tensors"]) == ["good"] and "invented" in kept["tables"]


def test_a_version_1_record_loses_its_private_values_when_the_run_resumes(stored):
    record = Path("guard/hfplugins-run.json")
    assert "heron" in record.read_text()
    run("guard.yaml")
    assert "heron" not in record.read_text() and json.loads(record.read_text())["format_version"] == 2


def test_a_version_1_record_still_notices_changes(stored, project):
    recipe = Path("guard.yaml").read_text()
    Path("recipe.yaml").write_text(recipe.replace("heron", "stork").replace("lora_dropout: 0.1\n", ""))
    Path("eroding.jsonl").write_text(Path("eroding.jsonl").read_text().replace("Yes.", "Yes!", 1))
    tiny.save_model(Path("aligned"), seed=1)
    said = project.error()
    names = ["plugins.guard.benign_probes: changed", "lora_dropout: was 0.1", "rows of train", "the model's weights"]
    assert all(name in said for name in names) and "heron" not in said and "stork" not in said
    assert "alignment_dataset" not in said


def test_a_version_1_run_that_left_an_option_at_a_default_which_has_changed_resumes(stored, caplog):
    recipe, record = Path("guard.yaml"), Path("guard/hfplugins-run.json")
    recipe.write_text(recipe.read_text().replace("  max_new_tokens: 4\n", ""))
    record.write_text(record.read_text().replace('"max_new_tokens": 4', '"max_new_tokens": 16'))
    run(recipe)
    assert "Resuming from guard/checkpoint-2." in caplog.messages


def test_a_finished_version_1_run_is_finished_unless_its_model_is_cut_short(stored, project, caplog):
    record = Path("plain/hfplugins-run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": True, "saving": True}))
    model = Path(shutil.copy("plain/checkpoint-2/model.safetensors", "plain"))
    assert run(shutil.copy("plain.yaml", "recipe.yaml")) is None and "has already finished" in caplog.text
    cut(model)
    assert "model.safetensors is cut short" in project.error()


@pytest.mark.launches
def test_a_version_1_checkpoint_of_two_zero3_ranks_resumes_past_newer_ones_with_a_ranks_file_cut(stored):
    os.symlink(ROOT / "recipes", "recipes")
    damaged = {3: "hfplugins/state-rank1.safetensors", 4: "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"}
    for step, name in damaged.items():
        os.truncate(shutil.copytree("zero3/checkpoint-2", Path(f"zero3/checkpoint-{step}")) / name, 500)
    said = launch([*ZERO3, "zero3.yaml", "--save_total_limit", "3"])
    assert all(f"Passing over zero3/checkpoint-{step}: {name}" in said for step, name in damaged.items())
    assert "Resuming from zero3/checkpoint-2." in said
    run("zero3.yaml", ["--output_dir", "today", "--gradient_accumulation_steps", "2"])
    check_resumed("zero3")
