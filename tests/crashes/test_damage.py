"""A run that meets a damaged checkpoint, a full disk or a second run resumes exactly, or stops with the reason."""

import fcntl
import os
import shutil
from pathlib import Path

import pytest

from hfplugins.cli.run import run
from tests.cli.project import LISA, ROOT, STOP, crash, distance
from tests.cli.test_launch import launch
from tests.cli.test_ppo import PPO

from .damage import cut, zero, zero_middle
from .record import ZERO3

RECIPES = {"plain": {"plugins": [STOP]}, "lisa": {"plugins": [STOP, LISA]}, "ppo": PPO | {"plugins": [STOP]}}
CUT = [(cut, name) for name in ("model.safetensors", "optimizer.pt", "trainer_state.json")]
GONE = [(Path.unlink, "optimizer.pt"), (Path.unlink, "model.safetensors")]
ZEROED = [
    (zero, "optimizer.pt"),
    (zero, "config.json"),
    (zero_middle, "optimizer.pt"),
    (zero_middle, "model.safetensors"),
]
DAMAGES = {"plain": CUT + GONE + ZEROED, "lisa": [CUT[0], GONE[0], ZEROED[2]], "ppo": [CUT[1], GONE[1], ZEROED[3]]}


@pytest.mark.parametrize("kind", RECIPES)
def test_a_checkpoint_with_a_file_cut_short_zeroed_or_gone_is_passed_over_and_the_file_is_named(project, caplog, kind):
    recipe = project.recipe(save_steps=1, **RECIPES[kind])
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 3)
    shutil.move("out", "crashed")
    for damage, name in DAMAGES[kind]:
        damage(shutil.copytree("crashed", Path("out")) / "checkpoint-3" / name)
        caplog.clear()
        run(recipe)
        (reason,) = (message for message in caplog.messages if message.startswith("Passing over out/checkpoint-3"))
        assert Path(name).stem in reason
        assert "Resuming from out/checkpoint-2." in caplog.messages
        assert distance("out", "unbroken") == 0
        shutil.rmtree("out")


@pytest.mark.parametrize("kind", ["plain", "lisa"])
def test_the_only_checkpoint_is_not_given_up_for_a_damaged_optimizer(project, kind):
    crash(project.recipe(save_steps=1, save_total_limit=1, **RECIPES[kind]), 3)
    cut(Path("out/checkpoint-3/optimizer.pt"))
    assert "out/checkpoint-3 has been damaged since it was saved" in project.error()
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]


def test_a_checkpoint_without_checksums_is_passed_over_for_a_damaged_optimizer(project, caplog):
    recipe = project.recipe(save_steps=1, **RECIPES["plain"])
    crash(recipe, 2)
    for folder in Path("out").glob("checkpoint-*/hfplugins"):  # as a stock trainer leaves them
        shutil.rmtree(folder)
    zero_middle(Path("out/checkpoint-2/optimizer.pt"))
    run(recipe)
    assert "Passing over out/checkpoint-2: optimizer.pt is cut short or damaged." in caplog.messages
    assert "Resuming from out/checkpoint-1." in caplog.messages


@pytest.mark.launches
def test_two_zero3_ranks_without_a_plugin_pass_over_a_damaged_share_of_the_optimizer(project, monkeypatch):
    Path("recipes").symlink_to(ROOT / "recipes")
    recipe = project.recipe(save_steps=1, **RECIPES["plain"])
    with monkeypatch.context() as crashing:
        crashing.setenv("CRASH_AFTER", "3")
        launch([*ZERO3, recipe], succeeds=False)
    zero_middle(Path("out/checkpoint-3", name := "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"))
    said = launch([*ZERO3, recipe])
    assert f"Passing over out/checkpoint-3: {name} is damaged" in said and "Resuming from out/checkpoint-2." in said


def test_a_damaged_best_checkpoint_does_not_become_the_model(project):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    recipe = project.recipe(
        save_steps=1, eval_strategy="steps", eval_steps=1, test_split_size=2, plugins=[STOP], **best
    )
    crash(recipe, 3)
    zero_middle(Path("out/checkpoint-1/model.safetensors"))
    assert "out/checkpoint-1: model.safetensors is damaged" in project.error()
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("kind", ["plain", "ppo"])
def test_a_damaged_final_model_is_not_taken_for_finished(project, kind):
    recipe = project.recipe(save_steps=4, **RECIPES[kind])
    run(recipe)
    shutil.move("out", "whole")
    for damage, name in [*((each, "model.safetensors") for each in (cut, zero, zero_middle)), (cut, "config.json")]:
        shutil.rmtree("out", ignore_errors=True)
        damage(shutil.copytree("whole", Path("out")) / name)
        said = project.error()
        assert f"finished, but {name} is" in said and "--resume_from_checkpoint out/checkpoint-4" in said
    run(recipe, ["--resume_from_checkpoint", "out/checkpoint-4", "--output_dir", "again"])
    assert distance("again", "whole") == 0


def test_a_run_that_died_in_its_first_save_starts_over(project):
    recipe = project.recipe(save_steps=1, **RECIPES["lisa"])
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 1)
    Path("out/checkpoint-1/hfplugins/manifest.json").unlink()
    run(recipe)
    assert distance("out", "unbroken") == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device on which every write finds no space")
@pytest.mark.parametrize("kind", RECIPES)
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(project, kind):
    recipe = project.recipe(save_steps=1, **RECIPES[kind])
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 2)
    full = Path("out", "" if kind == "ppo" else "checkpoint-3", "tokenizer_config.json")  # PPO would save elsewhere
    full.parent.mkdir(exist_ok=True)
    full.symlink_to("/dev/full")
    assert "no space left on the disk while writing to out" in project.error()
    full.unlink()
    run(recipe)
    assert distance("out", "unbroken") == 0


@pytest.mark.parametrize("kind", ["plain", "ppo"])
def test_a_folder_that_another_run_holds_is_left_alone(project, kind):
    recipe = project.recipe(**RECIPES[kind])
    Path("out").mkdir()
    fcntl.flock(other := os.open("out", os.O_RDONLY), fcntl.LOCK_EX)
    assert "Another run is writing to out" in project.error()
    assert not any(Path("out").iterdir())
    os.close(other)
    assert run(recipe).state.global_step == 4
