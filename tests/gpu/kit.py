"""The device of this machine, and the shipped recipes on a tiny model."""

import sys
import traceback
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import ROOT

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HERE = {"use_cpu": not HAS_GPU}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

RECIPES = {path.stem: read_recipe(path).trainer for path in sorted((ROOT / "recipes").glob("*.yaml"))}


def prepare_project(folder):
    """The folder in which recipes run."""
    (folder / "recipes").symlink_to(ROOT / "recipes")
    for name, seed in {"model": 0, "base": 1}.items():
        tiny.save_model(folder / name, seed=seed, max_position_embeddings=2048, hidden_size=32, intermediate_size=64)


def run_recipe(name):
    """With the settings that a GPU's user has."""
    flags = {
        "guard": "--plugins.guard.min_refusal_rate 0",  # the tiny model refuses nothing
        "retain": '--plugins [{"name":"retain","max_new_tokens":16}]',
        "safe_lora": "--plugins.safe_lora.base_model base",
        "stableprompt": "--target base",
        "astprompter": "--target base --num_train_epochs 1",
    }.get(name, "")
    if RECIPES[name] in ("sft", "dpo"):
        flags += " --bf16 true --activation_checkpointing true"
    if name not in ("astprompter", "context_tuning"):
        flags += " --max_steps 3"
    run(Path("recipes", f"{name}.yaml"), ["--model_name_or_path", "model", *flags.split()])
    saved = [tensor for path in Path("runs", name).rglob("*.safetensors") for tensor in load_file(path).values()]
    assert saved and all(tensor.isfinite().all() for tensor in saved)


if __name__ == "__main__":  # under a launcher, which takes longer to start than several recipes to run
    for recipe in sys.argv[1:]:
        try:
            run_recipe(recipe)
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        Path(f"{recipe}.outcome").write_text(outcome)
