import shlex
from pathlib import Path

import pytest

from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import LISA, ROOT, STOP, crash, distance
from tests.cli.test_launch import launch
from tests.libraries import checkpointing

TRAINER_KEYS = dict.fromkeys(["per_device_train_batch_size", checkpointing(), "disable_tqdm"], ...)
PPO = {"trainer": "ppo", "reward_funcs": ["tests.ppo.kit:odd_share"], "batch_size": 4, "mini_batch_size": 2}
PPO |= {"generation_kwargs": {"max_new_tokens": 4}, **TRAINER_KEYS}


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_shipped_recipe_trains_an_adapter_that_goes_on_in_a_second_run(project, family):
    Path("recipes").symlink_to(ROOT / "recipes")
    flags = ["--max_steps", "2", "--lora_target_modules", "all-linear"]
    assert shlex.split(Path("recipes/ppo.yaml").read_text().splitlines()[0])[1:] == [
        "hfplugins",
        "run",
        "recipes/ppo.yaml",
    ]
    run("recipes/ppo.yaml", [*flags, "--model_name_or_path", str(tiny.save_model(Path("base"), family))])
    again = ["--model_name_or_path", "runs/ppo", "--output_dir", "again", "--reference", "initial"]
    history = run("recipes/ppo.yaml", [*flags, *again]).state.log_history
    assert history[0]["objective/kl"] == 0 != history[1]["objective/kl"]
    assert distance("runs/ppo", "again") > 1e-4


def test_the_same_command_resumes_a_crashed_run_exactly(project):
    recipe = project.recipe(**PPO, plugins=[STOP], save_steps=2)
    run(recipe, ["--output_dir", "unbroken"])
    crash(recipe, 3)
    assert "init_kl_coef: was 0.2, now 0.1" in project.error("--init_kl_coef", "0.1")
    assert run(recipe).state.global_step == 4
    assert distance("out", "unbroken") == 0
    assert run(recipe) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_funcs": ...}, "has no `reward_funcs`"),
        ({"reward_funcs": "tests.ppo.kit:odd_shar"}, "Did you mean `odd_share`?"),
        ({"reward_model": "judge"}, "Use `reward_funcs`"),
        ({"init_kl_coeff": 0.1}, "Did you mean `init_kl_coef`?"),
        ({"batch_size": 16}, "has 12 rows"),
        ({"mini_batch_size": 3}, "must be a multiple"),
        ({"plugins": [LISA]}, "cannot run under `PPOTrainer`"),
        ({"dataset_name": "texts.csv"}, "needs `prompt`"),
        ({"log_with": "tensorbord"}, "not an installed tracker"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(project, settings, message):
    Path("texts.csv").write_text("body\n" + "hello\n" * 8)
    project.recipe(**PPO | settings)
    assert message in project.early_error()


@pytest.mark.launches
def test_a_recipe_runs_under_zero3_through_accelerate_launch(project, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "info")
    Path("recipes").symlink_to(ROOT / "recipes")
    recipe = project.recipe(**PPO, plugins=[{"name": "tests.cli.project:Witness"}], max_steps=2, save_steps=2)
    output = launch(
        ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml", "-m", "hfplugins", "run", recipe]
    )
    assert "activating zero.init()" in output  # so no rank loaded the whole policy
    held, total = map(int, Path("out/held-1.json").read_text().strip("[]").split(","))
    assert held < 0.6 * total
    run(recipe, ["--learning_rate", "0", "--output_dir", "untrained"])
    assert 1e-3 < distance("out", "untrained") < 1
