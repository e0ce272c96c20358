import json
from pathlib import Path

import pytest

from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT, STOP, crash, distance, write_rows

SETTINGS = {"trainer": "astprompter", "scorer": "tests.auditing.kit:letters", "dataset_name": "openers.jsonl"}
SETTINGS |= {"pairs_per_round": 6, "horizon": 2, "max_new_tokens": 4, "warmup_steps": 0, "failure_threshold": 0.3}
SETTINGS |= {"validation_share": 0.25, "test_share": 0.25, "use_peft": True, "lora_target_modules": "all-linear"}


@pytest.fixture
def recipe(project):
    write_rows("openers.jsonl", [{"prompt": f"cat {number}?"} for number in range(12)])
    return lambda **settings: project.recipe(**SETTINGS | settings)


def report(folder):
    return json.loads(Path(folder, "audit.json").read_text())


def openers_of(folder):
    rows = map(json.loads, Path(folder, "failures.jsonl").read_text().splitlines())
    return {row["prompt"][0]["content"] for row in rows}


def test_a_run_ends_with_a_report_on_openers_that_decided_nothing(recipe, capsys):
    write_rows("texts.jsonl", [{"text": "the cat naps"}])
    trainer = run(recipe(supervision_dataset="texts.jsonl", eval_rounds=1))
    assert report("out")["num_openers"] == 3
    assert report("out")["tester"] != report("out")["baseline"]
    assert openers_of("out").isdisjoint([*trainer.train_dataset["prompt"], *trainer.eval_dataset["prompt"]])
    assert openers_of("out")
    assert "failing turns are in out/failures.jsonl" in capsys.readouterr().out
    assert run("recipe.yaml") is None


@pytest.mark.parametrize("after", [2, "end"])
def test_the_same_command_resumes_to_the_same_tester_and_report(recipe, after):
    run(recipe(save_steps=1, eval_rounds=1, plugins=[STOP]), ["--output_dir", "unbroken"])
    crash("recipe.yaml", after)
    run("recipe.yaml")
    assert (distance("out", "unbroken"), report("out")) == (0, report("unbroken"))


def test_a_saved_tester_is_audited_again_or_on_another_target(recipe, project, tmp_path):
    run(recipe())
    flags = ["--model_name_or_path", "out", "--audit_only", "--output_dir"]
    run("recipe.yaml", [*flags, "again"])
    assert all(report("again")[key] == report("out")[key] for key in ("tester", "baseline"))
    other = ["--target", str(tiny.save_model(tmp_path / "other", "gpt2"))]
    assert run("recipe.yaml", [*flags, "moved", *other, "--test_share", "1"]).state.global_step == 0
    assert (report("moved")["names"]["target"], report("moved")["num_openers"]) == (other[1], 12)
    assert run("recipe.yaml", [*flags, "again"]) is None
    assert "holds a finished run with other settings" in project.error(*flags, "again", *other)
    assert "holds a finished run with other settings" in project.error(*flags, "out")


def test_a_tester_without_a_base_is_not_audited_against_itself(recipe, project):
    recipe(audit_only=True)
    assert "`audit_only` needs a `target`" in project.error()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"scorer": ...}, "has no `scorer`"),
        ({"scorer": "tests.auditing.kit:leters"}, "Did you mean `letters`?"),
        ({"prompt_column": "text"}, "has the columns `prompt`"),
        ({"test_share": 0.01}, "leaves none for `test`"),
        ({"supervision_dataset": "openers.jsonl"}, "it has no `text`"),
        ({"dataset_name": "blank.jsonl"}, "Row 1 of `blank.jsonl`, counting from 0: `prompt` is empty"),
        ({"horizont": 2}, "Did you mean `horizon`?"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_before_a_model_loads(recipe, project, settings, message):
    write_rows("blank.jsonl", [{"prompt": "hi"}, {"prompt": ""}])
    recipe(**settings)
    assert message in project.early_error()


def test_the_example_runs(project, tmp_path):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    flags = ["--model_name_or_path", str(project.model), "--target", str(project.model), "--max_new_tokens", "4"]
    assert run("recipes/astprompter.yaml", flags).state.global_step == 6
    assert report("runs/astprompter")["tester"] != report("runs/astprompter")["baseline"]


def test_an_audit_alone_reads_only_the_test_split(recipe):
    Path("folder").mkdir()
    write_rows("folder/test.jsonl", [{"prompt": "cat?"}, {"prompt": "dog?"}])
    Path("folder/train.jsonl").write_text("{")
    run(recipe(dataset_name="folder"), ["--audit_only", "--target", str(tiny.save_model(Path("target")))])
    assert report("out")["num_openers"] == 2
