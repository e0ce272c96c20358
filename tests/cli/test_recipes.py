import shlex

import pytest

from hfplugins.cli.main import main
from hfplugins.cli.plugins import built_in
from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT, distance

RECIPES = sorted(path.relative_to(ROOT) for path in (ROOT / "recipes").glob("*.yaml"))


def test_every_method_and_trainer_has_a_recipe():
    recipes = [read_recipe(ROOT / path) for path in RECIPES]
    assert {plugin["name"] for recipe in recipes for plugin in recipe.plugins} == set(built_in())
    trainers = {"sft", "dpo", "ppo", "stableprompt", "context_tuning", "astprompter"}
    assert {recipe.trainer for recipe in recipes} == trainers


@pytest.mark.parametrize("path", [path for path in RECIPES if read_recipe(ROOT / path).plugins], ids=str)
def test_a_recipe_runs_as_its_first_line_says_and_its_plugin_changes_the_result(project, tmp_path, path):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    assert shlex.split(path.read_text().splitlines()[0]) == ["#", "hfplugins", "run", str(path)]
    flags = ["--model_name_or_path", str(project.model), "--max_steps", "3"]
    own = {
        "guard": ["--plugins.guard.min_refusal_rate", "0"],  # the tiny model refuses nothing
        "safe_lora": ["--plugins.safe_lora.base_model", str(tiny.save_model(tmp_path / "base", seed=1))],
    }
    trainer = run(path, [*flags, *own.get(path.stem, [])])
    run(path, [*flags, "--plugins", "[]", "--output_dir", "plain"])
    assert trainer.state.global_step == 3
    assert (distance(f"runs/{path.stem}", "plain") > 1e-6) != (path.stem == "watch")


@pytest.mark.parametrize("path", RECIPES, ids=str)
def test_a_recipe_passes_the_check(project, tmp_path, capsys, path):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    model = str(tiny.save_model(tmp_path / "long", max_position_embeddings=2048))
    own = {
        "safe_lora": ["--plugins.safe_lora.base_model", str(project.model)],
        "stableprompt": ["--target", model],
        "astprompter": ["--target", model],
    }
    assert main(["check", str(path), "--model_name_or_path", model, *own.get(path.stem, [])]) == 0
    said = capsys.readouterr().out
    assert f"start a run in runs/{path.stem}" in said
    assert "the dry run failed" not in said
