import json
import os
import shutil
from pathlib import Path

import pytest
import transformers

from hfplugins.cli.main import main
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import LISA, STOP, build_trainer, crash, distance, write_rows

RECORD = Path("out/hfplugins-run.json")


def files(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("after", [3, "end"])
@pytest.mark.parametrize("keys", [{"plugins": [STOP]}, {"plugins": [STOP, LISA], "use_peft": True}])
def test_the_same_command_resumes_to_the_weights_of_an_unbroken_run(project, caplog, keys, after):
    recipe = project.recipe(save_steps=1, **keys)
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, after)
    assert run(recipe).state.global_step == 4
    assert f"Resuming from out/checkpoint-{3 if after == 3 else 4}" in caplog.text
    assert distance("out", "unbroken") == 0


@pytest.mark.parametrize(
    ("plugins", "marker"), [([STOP], "trainer_state.json"), ([STOP, LISA], "hfplugins/manifest.json")]
)
def test_a_half_written_checkpoint_is_passed_over(project, caplog, plugins, marker):
    recipe = project.recipe(save_steps=1, plugins=plugins)
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 3)
    Path("out/checkpoint-3", marker).write_text('{"cut sh')
    run(recipe)
    assert "Resuming from out/checkpoint-2" in caplog.text
    assert distance("out", "unbroken") == 0


def test_a_run_that_sigterm_stopped_is_not_taken_for_finished(project):
    recipe = project.recipe(plugins=[STOP], enable_jit_checkpoint=True)
    os.environ["SIGTERM_AFTER"] = "2"
    assert main(["run", recipe]) == 143
    del os.environ["SIGTERM_AFTER"]
    assert run(recipe).state.global_step == 4


def test_a_finished_run_says_so_and_touches_nothing(project, caplog):
    run(project.recipe(plugins=[LISA]))
    before = files("out")
    assert main(["run", "recipe.yaml"]) == 0
    assert "has already finished" in caplog.text
    assert "max_steps: was 4, now 5" in project.error("--max_steps", "5")
    assert files("out") == before


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--learning_rate 0.5", "learning_rate: was 0.01, now 0.5"),
        ("--seed 7", "seed: was 42, now 7"),
        ("--plugins.lisa.proximal_warmup 0", "plugins.lisa.proximal_warmup: was 0.1, now 0"),
        ("--plugins []", "plugins: was ['stop', 'lisa'], now []"),
    ],
)
def test_a_resume_with_other_settings_is_refused(project, flags, said):
    crash(project.recipe(save_steps=1, plugins=[STOP, LISA]), 1)
    before = files("out")
    assert said in project.error(*flags.split())
    assert files("out") == before


@pytest.mark.parametrize(
    ("file", "count", "name"), [("train.jsonl", 12, "train"), ("side.jsonl", 6, "plugins.lisa.alignment_dataset")]
)
def test_a_resume_on_edited_data_is_refused(project, file, count, name):
    crash(project.recipe(save_steps=1, plugins=[STOP, LISA]), 1)
    write_rows(file, tiny.text_rows(count, seed=9))
    assert f"the rows of {name}: was {count} rows" in project.error()


def test_a_setting_that_is_newer_than_the_run_is_a_change_only_if_it_is_given(project, caplog):
    crash(recipe := project.recipe(save_steps=1, plugins=[STOP]), 1)
    record = json.loads(RECORD.read_text())
    del record["settings"]["adam_beta1"]
    RECORD.write_text(json.dumps(record))
    assert "adam_beta1: is new" in project.error("--adam_beta1", "0.5")
    run(recipe)
    assert "Resuming from out/checkpoint-1" in caplog.text


def test_logging_may_change_and_a_default_may_be_spelt_out_on_resume(project, caplog):
    recipe = project.recipe(save_steps=1, plugins=[STOP])
    crash(recipe, 1)
    run(recipe, ["--logging_steps", "1", "--save_total_limit", "1", "--seed", "42"])
    assert "Resuming from out/checkpoint-1" in caplog.text


def test_anything_may_change_while_nothing_is_saved(project):
    recipe = project.recipe(plugins=[STOP])
    crash(recipe, 1)
    assert run(recipe, ["--max_steps", "2"]).state.global_step == 2


def test_checkpoints_without_an_optimizer_are_not_resumed(project):
    crash(project.recipe(save_steps=1, save_only_model=True, plugins=[STOP]), 2)
    assert "`save_only_model` left the optimizer out" in project.error()


def test_a_named_checkpoint_starts_the_run_and_its_own_checkpoints_continue_it(project, caplog):
    recipe = project.recipe(save_steps=1, plugins=[STOP, LISA])
    run(recipe, ["--output_dir", "first"])
    flags = ["--resume_from_checkpoint", "first/checkpoint-1"]
    crash(recipe, 3, *flags)
    run(recipe, flags)
    resumes = [message for message in caplog.messages if message.startswith("Resuming")]
    assert resumes == ["Resuming from first/checkpoint-1.", "Resuming from out/checkpoint-3."]
    assert distance("out", "first") == 0
    assert "Cannot resume from first" in project.error("--resume_from_checkpoint", "first", "--output_dir", "third")


def test_a_finished_run_is_lengthened_in_a_new_folder(project):
    recipe = project.recipe(lr_scheduler_type="constant", plugins=[LISA])
    run(recipe)
    run(recipe, ["--max_steps", "7", "--output_dir", "long"])
    run(recipe, ["--max_steps", "7", "--output_dir", "more", "--resume_from_checkpoint", "out/checkpoint-4"])
    assert distance("more", "long") == 0 < distance("more", "out")


def test_another_programs_checkpoints_are_resumed_only_on_request(project, caplog):
    recipe = project.recipe(save_steps=2)
    build_trainer(recipe).train()
    shutil.rmtree("out/checkpoint-4")
    assert "holds checkpoint-2, which no recipe wrote" in project.error()
    run(recipe, ["--resume_from_checkpoint", "true"])
    assert "Resuming from out/checkpoint-2" in caplog.text


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "adapter_config.json"])
def test_a_users_file_is_never_overwritten(project, name):
    project.recipe()
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"out holds {name}" in project.error()
    assert "a file is in the way" in project.error("--output_dir", f"out/{name}")
    assert Path("out", name).read_text() == "mine"


def test_the_record_has_the_resolved_recipe_and_versions(project):
    Path("out").mkdir()
    Path("out/train.log").write_text("a log may be there first")
    run(project.recipe(plugins=[LISA], eos_token="<eos>"), ["--plugins.lisa.rho", "3", "--max_steps", "2"])
    record = json.loads(RECORD.read_text())
    assert (record["format_version"], record["finished"]) == (2, True)
    assert record["versions"]["transformers"] == transformers.__version__
    assert record["settings"].items() >= {"max_steps": 2, "seed": 42, "eos_token": "<eos>"}.items()
    assert record["plugins"]["lisa"].items() >= {**LISA, "rho": 3, "proximal_warmup": 0.1}.items()


@pytest.mark.parametrize(("text", "said"), [('{"format_version": 3}', "Upgrade hfplugins"), ("{", "is damaged")])
def test_a_record_that_cannot_be_read_stops_the_run(project, text, said):
    project.recipe()
    RECORD.parent.mkdir()
    RECORD.write_text(text)
    assert said in project.error()


def test_a_failed_start_does_not_let_a_model_put_there_since_be_overwritten(project):
    crash(project.recipe(plugins=[STOP]), 0)
    tiny.save_model(Path("out"))
    before = files("out")
    assert "which no recipe wrote" in project.error()
    assert files("out") == before


def test_a_finished_run_does_not_stand_for_a_changed_or_missing_model(project):
    run(project.recipe(model_name_or_path=str(tiny.save_model(Path("base")))))
    tiny.save_model(Path("base"), seed=1)
    assert "base/model.safetensors: changed" in project.error()
    tiny.save_model(Path("base"))
    Path("out/model.safetensors").unlink()
    assert "its model is no longer there" in project.error()
