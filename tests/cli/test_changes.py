"""A run is not resumed after a change to anything that it reads, and the refusal names the change."""

import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
from datasets import Dataset

from hfplugins import VaccineCallback
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import KINDS, STOP, crash, write_rows
from tests.crashes.damage import zero_middle

SAVING = {"save_steps": 1, "plugins": [STOP]}
STREAMS = {
    "file": {"dataset_name": "data/train.jsonl", "dataset_streaming": True},
    "folder": {"dataset_name": "data", "dataset_streaming": True},
    "parquet": {"dataset_name": "tables", "dataset_streaming": True},
    "saved": {"dataset_name": "saved", "dataset_streaming": True},
    "mixture": {
        "dataset_name": ...,
        "datasets": [{"path": "json", "data_files": "data/train.jsonl"}],
        "streaming": True,
    },
}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new, 1))


def test_one_changed_row_of_a_large_dataset_is_noticed(project):
    def write(changed):
        Dataset.from_dict({"input_ids": [[5, 6 + (row == changed)] for row in range(200_001)]}).save_to_disk("large")

    write(None)
    crash(project.recipe(dataset_name="large", dataset_kwargs={"skip_prepare_dataset": True}, **SAVING), 1)
    write(300)
    assert "the rows of train: was 200001 rows" in project.error()


@pytest.mark.parametrize("kind", STREAMS)
def test_a_changed_local_file_that_is_streamed_is_noticed(project, caplog, kind):
    def write(seed):
        Path("data").mkdir(exist_ok=True)
        write_rows("data/train.jsonl", rows := tiny.text_rows(12, seed=seed))
        Dataset.from_list(rows).to_parquet("tables/train.parquet")
        Dataset.from_list(rows).save_to_disk("saved")

    write(0)
    crash(recipe := project.recipe(**STREAMS[kind], **SAVING), 1)
    write(1)
    assert any(f"{name}: changed" in project.error() for name in ("train.jsonl", "train.parquet", ".arrow"))
    write(0)
    run(recipe)
    assert "Resuming from out/checkpoint-1." in caplog.messages


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_change_to_any_file_of_the_model_is_named(project, caplog):
    shutil.copytree(project.model, "base")
    crash(recipe := project.recipe(model_name_or_path="base", **SAVING), 1)
    for name in ("chat_template.jinja", "tokenizer.json", "config.json", "model.safetensors"):
        flip_a_bit(Path("base", name))
        assert f"  base/{name}: changed\nRestore" in project.error()
        flip_a_bit(Path("base", name))
    Path("base/README.md").write_text("Notes do not count.")
    run(recipe)
    assert "Resuming from out/checkpoint-1." in caplog.messages


def test_a_change_to_the_model_under_an_adapter_is_named(project):
    shutil.copytree(project.model, "base")
    run(project.recipe(model_name_or_path="base", use_peft=True, max_steps=1, output_dir="adapter"))
    crash(project.recipe(model_name_or_path="adapter", **SAVING), 1)
    zero_middle(Path("base/model.safetensors"))
    assert "base/model.safetensors: changed" in project.error()


def test_a_change_to_a_reference_model_is_named(project):
    rows, keys = KINDS["ppo"]
    write_rows("train.jsonl", rows)
    shutil.copytree(project.model, "reference")
    short = {"generation_kwargs": {"max_new_tokens": 2}}
    crash(project.recipe(trainer="ppo", ref_model_name_or_path="reference", **keys, **short, **SAVING), 1)
    flip_a_bit(Path("reference/model.safetensors"))
    assert "reference/model.safetensors: changed" in project.error()


def test_a_new_version_of_a_model_from_the_hub_is_named(project, monkeypatch):
    def publish(commit, seed):
        tiny.save_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    repository = Path("cache/models--someone--tiny").absolute()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    publish("a" * 40, seed=0)
    crash(recipe := project.recipe(model_name_or_path="someone/tiny", **SAVING), 1)
    publish("b" * 40, seed=1)
    assert "  someone/tiny/model.safetensors: changed\nRestore" in project.error()
    publish("c" * 40, seed=0)
    assert run(recipe).state.global_step == 4


def test_a_change_to_a_file_that_the_recipe_names_is_named(project):
    shutil.copy(project.model / "chat_template.jinja", "template.jinja")
    write_rows("probes.jsonl", [{"prompt": "1+1"}])
    watch = {"name": "watch", "probes": "probes.jsonl", "max_new_tokens": 1, "judge": ["No."]}
    crash(project.recipe(chat_template_path="template.jinja", save_steps=1, plugins=[STOP, watch]), 1)
    edit("probes.jsonl", "1+1", "2+2")
    edit("template.jinja", "{", " {")
    said = project.error()
    assert "template.jinja: changed" in said and "the rows of plugins.watch.probes" in said


def test_changed_evaluation_rows_are_noticed_where_they_choose_the_model(project):
    Path("data").mkdir()
    write_rows("data/train.jsonl", tiny.text_rows(8))
    write_rows("data/test.jsonl", tiny.text_rows(2, seed=1))
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    crash(project.recipe(dataset_name="data", **best, **SAVING), 1)
    write_rows("data/test.jsonl", tiny.text_rows(2, seed=2))
    assert "the rows of evaluation" in project.error()


def test_a_checkpoint_of_another_folder_is_not_resumed_on_other_rows(project):
    crash(project.recipe(**SAVING), 1)
    write_rows("train.jsonl", tiny.text_rows(12, seed=5))
    said = project.error("--resume_from_checkpoint", "out/checkpoint-1", "--output_dir", "more")
    assert "Cannot resume from out/checkpoint-1: the training data's" in said


def test_a_default_that_an_upgrade_changed_is_noted_and_an_option_that_was_removed_is_refused(
    project, caplog, monkeypatch
):
    crash(project.recipe(save_steps=1, plugins=[STOP, {"name": "vaccine", "every": 2}]), 1)
    monkeypatch.setattr(VaccineCallback.__init__, "__defaults__", (3.0,))
    project.recipe(save_steps=1, plugins=[STOP, {"name": "vaccine"}])
    assert "  plugins.vaccine.every: was 2, now 1\nRestore" in project.error()
    assert run("recipe.yaml", ["--plugins.vaccine.every", "2"]).state.global_step == 4
    assert "plugins.vaccine.rho: was 2.0, now 3.0" in caplog.text
