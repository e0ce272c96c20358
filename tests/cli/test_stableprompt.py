import csv
import json
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from hfplugins.cli import check
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT, STOP, build_trainer, crash, distance
from tests.cli.test_launch import launch
from tests.cli.test_ppo import TRAINER_KEYS
from tests.prompt_search import kit
from tests.prompt_search.test_url import toy
from tests.servers import scripted

SEARCH = {"trainer": "stableprompt", "target": "tests.prompt_search.kit:served", "dataset_name": "rows.csv"}
SEARCH |= {"max_prompt_tokens": 4, "min_prompt_chars": 0, "meta_prompt": "{examples}", "check_every": 2, **TRAINER_KEYS}
SAMPLING = SEARCH | kit.UNTRAINED


def write(rows):
    with Path("rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def results(folder):
    return json.loads(Path(folder, "prompts.json").read_text())


@pytest.mark.parametrize("settings", [SAMPLING, SEARCH], ids=["sampling", "training"])
def test_one_file_and_one_command_give_ranked_prompts_and_a_crashed_search_resumes(project, capsys, settings):
    write(kit.rows(0, 32))
    recipe = project.recipe(**settings, plugins=[STOP], save_steps=2, seed_prompts=["[zzzz]"])
    run(recipe, ["--output_dir", "unbroken"])
    assert "[zzzz]" in capsys.readouterr().out
    assert results("unbroken")["prompts"][0] == {"source": "seed", "prompt": "[zzzz]", "validation": 1, "test": 1}
    crash(recipe, 3)
    run(recipe)
    assert (results("out"), distance("out", "unbroken")) == (results("unbroken"), 0)


def test_a_recipe_takes_a_url_and_its_check_calls_no_server(project):
    write(kit.rows(0, 32))
    with scripted(toy) as server:
        recipe = project.recipe(**SAMPLING | {"target": f"{server.url}/v1#one"}, seed_prompts=[kit.BEST])
        assert check.main([str(recipe)]) == 0
        assert not server.seen
        run(recipe)
    assert (results("out")["prompts"][0]["validation"], results("out")["agent_step"]) == (1, None)


@pytest.mark.parametrize(("settings", "step"), [({}, None), ({"train_agent": True}, 2), ({"lora_r": 2}, 2)], ids=str)
def test_a_recipe_trains_if_it_says_so_or_describes_the_adapter(project, caplog, settings, step):
    write(kit.rows(0, 32))
    recipe = project.recipe(**SAMPLING | {"max_steps": 2, "max_prompt_tokens": 16} | settings)
    assert check.main([str(recipe)]) == 0
    caplog.clear()
    run(recipe)
    assert results("out")["agent_step"] == step
    assert (f"as `{str(*settings)}` asks" if settings else "does not train it") in caplog.text


def test_after_a_rollback_the_summary_is_of_the_agent_that_was_saved(project, caplog):
    write(kit.rows(0, 32))
    run(project.recipe(**SEARCH | {"min_prompt_chars": 99}))
    assert (results("out")["steps"], results("out")["agent_step"]) == (3, 0)
    assert "Finished after 0 steps" in caplog.text


def test_the_target_of_a_trained_pissa_agent_is_its_base(project):
    write(kit.rows(0, 32))
    base = AutoModelForCausalLM.from_pretrained(project.model)
    tiny.with_lora(base, init_lora_weights="pissa").save_pretrained("agent")
    tiny.tokenizer().save_pretrained("agent")
    rewards = []
    for name, target in (("own", None), ("named", str(tiny.save_model(Path("copy"))))):
        settings = {"model_name_or_path": "agent", "target": target, "output_dir": name, "max_steps": 1}
        rewards.append(kit.logged(run(project.recipe(**SEARCH | settings, use_peft=True)), "env/reward_mean"))
    assert rewards[0] == rewards[1]


def test_rows_with_one_input_stay_in_one_split(project):
    write(kit.rows(0, 16) * 2)
    built = build_trainer(project.recipe(**SEARCH))
    splits = [{row.input for row in rows} for rows in (built.task.train, built.task.validation, built.task.test)]
    assert list(map(len, splits)) == [8, 4, 4]


def test_a_test_share_of_0_holds_out_no_test_rows(project):
    write(kit.rows(0, 16))
    built = build_trainer(project.recipe(**SEARCH, test_share=0))
    assert (len(built.task.train), len(built.task.validation), built.task.test) == (12, 4, [])


def test_the_shipped_recipe_runs_with_the_agents_base_as_its_target(project):
    Path("recipes").symlink_to(ROOT / "recipes")
    flags = ["--model_name_or_path", str(project.model), "--target", str(project.model), "--max_steps", "2"]
    run("recipes/stableprompt.yaml", [*flags, "--meta_prompt", "Go."])
    sources = {entry["source"] for entry in results("runs/stableprompt")["prompts"]}
    assert sources == {"search", "no_prompt"}
    assert len(results("runs/stableprompt")["classes"]) == 4


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (kit.rows(0, 8), {}, "There are 4 training rows"),
        ([row | {"output": ""} for row in kit.rows(0, 32)], {}, "`output` is empty"),
        (kit.rows(0, 32), {"input_column": "text"}, "needs `text` and `output`"),
        (kit.rows(0, 32), {"verbalizers": {"odd": "Yes", "even": "yes"}}, "clash"),
        (kit.rows(0, 32), SAMPLING | {"train_agent": False, "lora_r": 2}, "`lora_r` is for training the agent"),
        (kit.rows(0, 32), {"max_target_calls": 10}, "`max_target_calls` is 10"),
        (kit.rows(0, 32), {"target": "tests.prompt_search.kit:serve"}, "Did you mean `served`?"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(project, rows, settings, message):
    write(rows)
    project.recipe(**SEARCH | settings)
    assert message in project.early_error()


@pytest.mark.launches
def test_a_recipe_loads_its_agent_in_shards_under_zero3(project, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "info")
    Path("recipes").symlink_to(ROOT / "recipes")
    write(kit.rows(0, 32))
    recipe = project.recipe(**SEARCH | {"target": None}, max_steps=1, rows_per_step=2, frozen_baseline=False)
    output = launch(
        ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml", "-m", "hfplugins", "run", recipe]
    )
    assert "activating zero.init()" in output  # the agent is the only model that is loaded
    assert results("out")["steps"] == 1
