"""Data that could be read in two ways, and mistakes that the libraries meet late."""

import json
import shutil
from pathlib import Path

import pytest

from hfplugins.cli.data.files import read_file
from hfplugins.cli.run import build_trainer
from tests import tiny
from tests.cli.project import write_rows
from tests.cli.test_ppo import PPO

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


def quoted(value):
    return '"' + json.dumps(value).replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "text", "column", "expected"),
    [
        ("a.csv", '"Notes, misc",prompt,completion\nx,def f():,    return 1\n', "completion", ["    return 1"]),
        ("a.csv", "Format:,text\nprompt,completion\na,b\n", "completion", ["b"]),
        ("a.csv", "Prompt,chosen,rejected\na,b,c\n", "prompt", ["a"]),
        ("a.csv", 'input_ids,assistant_masks\n"[5,6]","[0,1]"\n', "assistant_masks", [[0, 1]]),
        ("a.csv", f"prompt\n{quoted([{'name': 'a', **CHAT[0]}])}\n", "prompt", [[{"name": "a", **CHAT[0]}]]),
        ("a.csv", f"prompt\n{quoted([{'name': 'a', 'role': 'b'}])}\n", "prompt", ['[{"name": "a", "role": "b"}]']),
        ("a.jsonl", '{"text": "a", "id": 1}\n{"text": "b", "id": "2b"}\n', "id", [1, "2b"]),
    ],
)
def test_a_column_is_read_as_it_was_meant(tmp_path, name, text, column, expected):
    (tmp_path / name).write_text(text)
    assert list(read_file(tmp_path / name)[column]) == expected


def test_a_quote_that_may_have_swallowed_rows_of_a_tsv_file_is_reported(tmp_path, caplog):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\nSay hi\t"Hi\nq2\ta2\nsize?\t12"\n')
    read_file(tmp_path / "a.tsv")
    assert "line 2: a quoted value runs over lines that look like rows" in caplog.text


@pytest.mark.parametrize(
    ("rows", "settings", "said"),
    [
        (None, {"per_device_train_batch_size": 16, "dataloader_drop_last": True}, "ended without a step"),
        (None, {"max_length": 2}, "Raise `max_length`"),
        (None, {"model_init_kwargs": {"atn_implementation": "eager"}}, "atn_implementation"),
        (None, {"dataloader_num_workers": -1}, "`dataloader_num_workers` must be"),
        (None, EVALUATING | {"metric_for_best_model": "accuracy"}, "eval_accuracy"),
        (None, PPO | {"generation_kwargs": {"max_new_token": 4}}, "Did you mean `max_new_tokens`?"),
        (None, PPO | {"generation_kwargs": {"temperature": 0}}, "must be above 0"),
        ([{"body": "a"}, {"body": None, "id": 2}], {"dataset_text_field": "body"}, "row 2 has no `body`"),
        ([{"input_ids": [5, 9000]}], {}, "has the token 9000"),
        (tiny.preference_rows(4), {"trainer": "dpo", "loss_type": "sigmod"}, "Unknown loss type: sigmod"),
        ([{"prompt": "a", "chosen": CHAT, "rejected": CHAT}], {"trainer": "dpo"}, "all be text or all be messages"),
    ],
)
def test_a_mistake_gives_one_message_and_no_finished_run(project, rows, settings, said):
    if rows:
        write_rows("train.jsonl", rows)
    project.recipe(**settings)
    assert said in project.error()
    assert not list(Path("out").glob("*.safetensors"))


def test_weights_that_git_lfs_has_not_fetched_are_named(project):
    shutil.copytree(project.model, "model")
    Path("model/model.safetensors").write_text("version 1\noid sha256:00\nsize 9\n")
    project.recipe(model_name_or_path="model")
    assert "Git LFS pointer" in project.error()
