import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT, STOP, build_trainer, crash, distance, write_rows
from tests.context_tuning import kit

TUNING = {"trainer": "context_tuning", "dataset_name": "tasks", "max_steps": 2}


@pytest.fixture
def tasks(project):
    for task in ("pets", "my_plants"):
        Path("tasks", task).mkdir(parents=True)
        for split in (13, 100):
            write_rows(f"tasks/{task}/{task}_4_{split}_train.jsonl", kit.rows(4, split))
            write_rows(f"tasks/{task}/{task}_4_{split}_test.jsonl", kit.rows(6))
    return project


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def test_a_folder_is_scored_per_task_and_finished_tasks_are_skipped(tasks, capsys):
    recipe = tasks.recipe(**TUNING, scored_share=0.5, num_demonstrations=3)
    run(recipe, ["--tasks", "pets", "--splits", "100"])
    written = Path("out/pets/100/adapter_model.safetensors").stat().st_mtime_ns
    run(recipe)
    assert Path("out/pets/100/adapter_model.safetensors").stat().st_mtime_ns == written
    assert "Mean of tasks" in capsys.readouterr().out
    assert len(list(Path("out").glob("*/*/scores.json"))) == 4
    scores, rows = read("out/pets/13", "scores.json"), read("out/pets/13", "predictions.json")["rows"]
    assert (scores["num_rows"], scores["metric"]) == (3, "macro_f1")
    alone = kit.trainer("alone", demos=kit.rows(4, 13)[:3], queries=[kit.rows(6)[row["row"]] for row in rows])
    for way in ("zero_shot", "icl"):
        assert scores[way]["loss"] == pytest.approx(alone.evaluate(baseline=way)["eval_loss"])
    assert scores["tuned"]["loss"] != scores["icl"]["loss"]
    assert scores["tuned"]["accuracy"] == sum(row["tuned"] == row["output"] for row in rows) / 3
    assert "scored_share: was 0.5, now 1" in tasks.error("--scored_share", "1")


def test_repeats_of_a_demonstration_are_not_scored_and_cut_rows_are_marked(project, caplog):
    rows = [*kit.rows(4), kit.rows(1)[0] | {"input": "x" * 30}]
    write_rows("rows.jsonl", rows * 2)
    run(project.recipe(**TUNING | {"dataset_name": "rows.jsonl"}, num_demonstrations=2, max_example_tokens=20))
    saved = read("out/rows/42", "predictions.json")
    shown = {each["row"] % 5 for each in saved["demonstrations"]}
    assert [each["row"] for each in saved["rows"]] == [number for number in range(10) if number % 5 not in shown]
    assert all(each["cut"] == (each["row"] % 5 == 4) for each in saved["rows"] + saved["demonstrations"])
    assert "repeat the input of a demonstration" in caplog.text


def test_a_datasets_own_test_split_is_scored(project):
    Path("own").mkdir()
    for name, count in (("train", 4), ("test", 3)):
        write_rows(f"own/{name}.jsonl", [{"q": r["input"], "a": r["output"]} for r in kit.rows(count, count)])
    run(project.recipe(**TUNING | {"dataset_name": "own"}, input_column="q", output_column="a", model_revision="v2"))
    assert read("out/own/42", "adapter_config.json")["revision"] == "v2"
    assert [len(read("out/own/42", "predictions.json")[key]) for key in ("demonstrations", "rows")] == [4, 3]


def test_one_file_is_split_and_a_crashed_task_resumes(project):
    write_rows("rows.jsonl", [{"input": row["input"], "output": row["output"]} for row in kit.rows(9)])
    settings = {"dataset_name": "rows.jsonl", "max_steps": 4, "save_strategy": "steps", "save_steps": 1}
    recipe = project.recipe(**TUNING | settings, plugins=[STOP], max_answer_tokens=6)
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 2)
    run(recipe)
    assert distance("out/rows/42", "unbroken/rows/42") == 0
    tested = [row["input"] for row in read("out/rows/42", "predictions.json")["rows"]]
    shown = [row.input for row in build_trainer(recipe).train_dataset]
    assert (len(shown), sorted(shown + tested)) == (4, sorted(row["input"] for row in kit.rows(9)))


def test_the_shipped_recipe_runs_on_an_adapter_and_with_no_test_rows(project):
    Path("recipes").symlink_to(ROOT / "recipes")
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(Path("long"), max_position_embeddings=4096))
    tiny.with_lora(base).save_pretrained("lora")
    run(
        "recipes/context_tuning.yaml",
        ["--model_name_or_path", "lora", "--max_steps", "1", "--num_demonstrations", "24"],
    )
    assert distance("runs/context_tuning/teams/42/base", "lora") == 0
    assert not Path("runs/context_tuning/teams/42/scores.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": ["pest"]}, "Did you mean `pets`?"),
        ({"splits": [14]}, "has no split 14; it has [13, 100]"),
        ({"num_demonstrations": 5}, "has only 4 rows"),
        ({"num_demonstrations": 1}, "pets, split 100: There is a single demonstration"),
        ({"input_template": "x" * 60 + "{input}"}, "pets, split 13: The context is too long"),
        ({"scored_share": 0}, "`scored_share` must be above 0"),
        ({"dataset_name": "bad.jsonl"}, "Row 4 of `bad.jsonl`, counting from 0: the output 'pot' is not"),
        ({"eval_strategy": "epoch"}, "no rows to evaluate on but its test rows"),
        ({"push_to_hub": True, "hub_private_repo": True}, "`push_to_hub` is for one run"),
    ],
)
def test_a_mistake_in_any_task_is_found_before_one_is_tuned(tasks, settings, message):
    write_rows("bad.jsonl", [*kit.rows(4), kit.rows(1)[0] | {"output": "pot"}])
    tasks.recipe(**TUNING | settings)
    assert message in tasks.error()
    assert not Path("out").exists()
