"""The shipped recipes finish on a GPU with a tiny model, alone and as one rank of each back end."""

import os
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT
from tests.cli.test_launch import launch
from tests.libraries import checkpointing

from .kit import needs_gpu

pytestmark = needs_gpu

RECIPES = {path.stem: read_recipe(path).trainer for path in sorted((ROOT / "recipes").glob("*.yaml"))}
TUNING = [name for name, trainer in RECIPES.items() if trainer in ("sft", "dpo")]
LAUNCHES = [*((name, "fsdp2") for name in TUNING), *((name, zero) for name in RECIPES for zero in ("zero2", "zero3"))]
FLAGS = {
    "guard": "--plugins.guard.min_refusal_rate 0",  # the tiny model refuses nothing
    "retain": '--plugins [{"name":"retain","max_new_tokens":16}]',
    "safe_lora": "--plugins.safe_lora.base_model base",
    "stableprompt": "--target base --train_agent true",
    "astprompter": "--target base --num_train_epochs 1",
}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    for name, seed in {"model": 0, "base": 1}.items():
        tiny.save_model(tmp_path / name, seed=seed, max_position_embeddings=2048, hidden_size=32, intermediate_size=64)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)


def flags(name):
    """The settings that a GPU's user has."""
    usual = f"--bf16 true --{checkpointing()} true" if name in TUNING else ""
    length = "" if name in ("astprompter", "context_tuning") else "--max_steps 3"
    return f"--model_name_or_path model {FLAGS.get(name, '')} {usual} {length}".split()


def assert_saved_finite_weights(name):
    saved = [tensor for path in Path("runs", name).rglob("*.safetensors") for tensor in load_file(path).values()]
    assert saved and all(tensor.isfinite().all() for tensor in saved)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_finishes(name):
    run(f"recipes/{name}.yaml", flags(name))
    assert_saved_finite_weights(name)


@pytest.mark.parametrize(("name", "backend"), LAUNCHES)
def test_a_recipe_finishes_as_one_rank(name, backend):
    launcher = f"accelerate launch --config_file recipes/accelerate/{backend}.yaml --num_processes 1"
    launch([*launcher.split(), "-m", "hfplugins", "run", f"recipes/{name}.yaml", *flags(name)], on_gpu=True)
    assert_saved_finite_weights(name)
