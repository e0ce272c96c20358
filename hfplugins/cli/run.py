"""`hfplugins run`. The libraries are imported late, because they read the recipe's `env` on import."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.errors import UsageError
from .recipe import read_recipe

if TYPE_CHECKING:
    from transformers import Trainer

    from .job import Job

_HELP = """\
usage: hfplugins run RECIPE [--KEY VALUE ...]

Train from a YAML recipe: a config of `trl sft` or `trl dpo`, with two more keys.

  trainer: sft                  # the default, or dpo
  plugins:
    - name: lisa                # or module:Class, for your own
      alignment_dataset: data/refusals.jsonl

Flags override the file: --learning_rate 1e-4, --plugins.lisa.rho 2.
`trl sft --help` and `trl dpo --help` list the other keys.
The same command again resumes from the newest complete checkpoint.

On several devices:
  accelerate launch --config_file CONFIG -m hfplugins run RECIPE"""


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(_HELP)
        return 0
    if not argv or argv[0].startswith("-"):
        raise UsageError("The recipe comes first: hfplugins run RECIPE [--KEY VALUE ...]")
    run(argv[0], argv[1:])
    return 0


def build_trainer(recipe: str | os.PathLike[str], flags: Sequence[str] = ()) -> "Trainer":
    """The trainer of a recipe, with its plugins. It has not trained, and what `output_dir` holds is not looked at."""
    return _prepare(recipe, flags).build()


def run(recipe: str | os.PathLike[str], flags: Sequence[str] = ()) -> "Trainer | None":
    """Train or resume, save the model, and return the trainer. None if the run had already finished."""
    job = _prepare(recipe, flags)

    from .training import train

    return train(job)


def _prepare(path: str | os.PathLike[str], flags: Sequence[str]) -> "Job":
    recipe = read_recipe(path, flags)
    os.environ.update(recipe.env)

    from .job import Job

    return Job(recipe)
