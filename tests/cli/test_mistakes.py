"""Data that could be read in two ways, and mistakes that the libraries meet late."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import TrainerCallback

from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import prepare, run
from tests import tiny
from tests.cli.project import build_trainer, distance, write_rows
from tests.cli.test_ppo import PPO
from tests.data.test_files import lines, table

CHAT = tiny.chat_rows(1)[0]["messages"]
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "test_split_size": 2}


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        ({"text": "hello", "Prompt": "x", "Completion": "y", "Labels": "urgent"}, {}),
        ({"Text": "hello", "Labels": "urgent"}, {}),
        ({"text": "hello", "prompt": "x"}, {}),
        ({"Body": "hello", "Prompt": "x", "Completion": "y"}, {"text": "Body"}),
        ({"Body": "hello", "prompt": "x", "completion": "y"}, {"text": "Body"}),
    ],
)
def test_other_columns_do_not_take_the_place_of_the_text(project, row, mapping):
    write_rows("train.jsonl", [row] * 2)
    trainer = build_trainer(project.recipe(dataset_columns=mapping))
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]) == "hello<eos>"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("note", ["text", "completion", "rejected"])
def test_a_note_with_the_name_of_another_format_may_hold_anything(project, name, note):
    rows = [{"messages": CHAT, note: value} for value in (False, None, "seen")]
    cells = [row | {"messages": json.dumps(CHAT)} for row in rows]
    Path(name).write_text(table(cells) if name == "a.csv" else lines(rows))
    write_rows("train.jsonl", [{"messages": CHAT}] * 3)
    noted, plain = (build_trainer(project.recipe(dataset_name=each)) for each in (name, "train.jsonl"))
    assert list(noted.train_dataset["input_ids"]) == list(plain.train_dataset["input_ids"])


@pytest.mark.parametrize(
    ("settings", "used", "others"),
    [
        ({}, {"messages": CHAT}, {"completion": "a", "chosen": "b", "rejected": "c"}),
        ({}, {"prompt": "a", "completion": "b"}, {"messages": CHAT, "chosen": CHAT}),
        ({}, {"messages": CHAT}, {"conversations": [{"from": "user", "value": "a"}]}),
        ({"dataset_text_field": "chosen"}, {"chosen": "a"}, {"prompt": CHAT, "rejected": CHAT}),
        ({"trainer": "dpo"}, {"prompt": "a", "chosen": "b", "rejected": "c"}, {"messages": CHAT}),
    ],
)
def test_no_column_is_left_by_which_trl_could_mistake_the_format(project, caplog, settings, used, others):
    write_rows("train.jsonl", [used | others] * 4)
    job = prepare(read_recipe(project.recipe(**settings, **EVALUATING)))
    assert list(job.rows["train"]) == [used] * 2
    assert not others.keys() & job.build().eval_dataset.column_names
    assert "Training leaves out the column(s)" in caplog.text


@pytest.mark.parametrize("notes", [("a", "b"), ("a", None), (1, 2)])
@pytest.mark.parametrize("mapping", [..., {"prompt": "prompt", "completion": "completion"}])
def test_a_completion_keeps_its_eos_token_beside_a_text_column(project, notes, mapping):
    write_rows("train.jsonl", [{"prompt": "a", "completion": " b", "text": note} for note in notes])
    trainer = build_trainer(project.recipe(dataset_columns=mapping))
    assert trainer.processing_class.batch_decode(list(trainer.train_dataset["input_ids"])) == ["a b<eos>"] * 2


@pytest.mark.parametrize("others", [{"chosen": "a", "rejected": "b"}, {"messages": None}])
def test_text_is_read_and_checked_beside_columns_that_sft_cannot_use(project, others):
    write_rows("train.jsonl", [{"text": "hello", **others}] * 2)
    trainer = build_trainer(project.recipe())
    assert trainer.processing_class.decode(trainer.train_dataset[0]["input_ids"]) == "hello<eos>"
    write_rows("train.jsonl", [{"text": text, **others} for text in ("hello", 5)])
    assert "train.jsonl, line 2: `text` is a number here" in project.early_error()


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        (None, {"per_device_train_batch_size": 16, "dataloader_drop_last": True}, "ended without a step"),
        (None, {"max_length": 2}, "Raise `max_length`"),
        (None, {"model_init_kwargs": {"atn_implementation": "eager"}}, "atn_implementation"),
        (None, {"dataloader_num_workers": -1}, "`dataloader_num_workers` must be"),
        (None, PPO | {"generation_kwargs": {"max_new_token": 4}}, "Did you mean `max_new_tokens`?"),
        (None, PPO | {"generation_kwargs": {"temperature": 0}}, "must be above 0"),
        ([{"body": "a"}, {"body": None, "id": 2}], {"dataset_text_field": "body"}, "row 2 has no `body`"),
        ([{"input_ids": [5, 9000]}], {}, "has the token 9000"),
        ([{"prompt": "a", "chosen": CHAT, "rejected": CHAT}], {"trainer": "dpo"}, "all be text or all be messages"),
    ],
)
def test_a_mistake_gives_one_message_and_no_finished_run(project, rows, settings, said):
    if rows:
        write_rows("train.jsonl", rows)
    project.recipe(**settings)
    assert said in project.error()
    assert not list(Path("out").glob("*.safetensors"))


def test_a_loss_type_is_refused_before_a_model_loads_and_only_if_trl_would(project):
    recipe = project.recipe(trainer="dpo", dataset_name="pairs.jsonl")
    assert "`loss_type` cannot be `sigmod`. Did you mean `sigmoid`?" in project.early_error("--loss_type", "sigmod")
    trainer = build_trainer(recipe)
    trainer.loss_types = ["sigmod"]
    with pytest.raises(ValueError, match="Should be one of") as refusal:
        trainer.train()
    names = re.findall(r"'(\w+)'", str(refusal.value))
    assert prepare(read_recipe(recipe, ["--loss_type", *names])).args.loss_type == names


def test_a_misnamed_best_metric_is_refused_before_step_one(project):
    project.recipe(**EVALUATING | {"eval_steps": 2}, metric_for_best_model="accuracy")
    said = project.error()
    assert "`metric_for_best_model` is `accuracy`, and the evaluation has `loss`" in said
    assert "`mean_token_accuracy`" in said
    assert not list(Path("out").glob("checkpoint-*"))


class CountingCallback(TrainerCallback):
    count = 0

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        metrics["eval_count"] = self.count = self.count + 1


def test_a_users_own_callback_may_supply_the_best_metric(project):
    recipe = project.recipe(**EVALUATING, plugins=[{"name": f"{__name__}:CountingCallback"}])
    assert "'eval_cuont', which is not found" in project.error("--metric_for_best_model", "cuont")
    assert run(recipe, ["--metric_for_best_model", "count"]).state.best_metric == 4


@pytest.mark.parametrize("metric", ["mean_token_accuracy", "eval_watch/weight_drift"])
def test_trying_the_best_metric_leaves_no_trace(project, metric):
    recipe = project.recipe(**EVALUATING, use_peft=True, lora_dropout=0.5, plugins=[{"name": "watch"}])
    plain, tried = run(recipe), run(recipe, ["--metric_for_best_model", metric, "--output_dir", "tried"])
    assert distance("out", "tried") == 0
    assert list(map(list, tried.state.log_history)) == list(map(list, plain.state.log_history))
    assert len(tried.eval_dataset) == 2


def test_weights_that_git_lfs_has_not_fetched_are_named(project):
    shutil.copytree(project.model, "model")
    Path("model/model.safetensors").write_text("version 1\noid sha256:00\nsize 9\n")
    project.recipe(model_name_or_path="model")
    assert "Git LFS pointer" in project.error()
