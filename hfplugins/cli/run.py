"""`hfplugins run`. The libraries are imported late, because they read the recipe's `env` on import."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import UsageError
from .recipe import read_recipe

_HELP = """\
usage: hfplugins run RECIPE [--KEY VALUE ...]

Train from a YAML recipe: a config of `trl sft` or `trl dpo`, with two more keys.

  trainer: sft                  # the default; also dpo, ppo, stableprompt, context_tuning and astprompter
  plugins:
    - name: lisa                # or module:Class, for your own
      alignment_dataset: data/refusals.jsonl

Flags override the file: --learning_rate 1e-4, --plugins.lisa.rho 2.
`trl sft --help` and `trl dpo --help` list the other keys, and docs/recipes.md those of the rest.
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


def build_trainer(recipe: str | os.PathLike[str], flags: Sequence[str] = ()) -> Any:
    """The trainer of a recipe, with its plugins. It has not trained, and what `output_dir` holds is not looked at."""
    return _prepare(recipe, flags)[0].build()


def run(recipe: str | os.PathLike[str], flags: Sequence[str] = ()) -> Any:
    """Train or resume, save the model, and return the trainer. None if the run had finished, or is one of tasks."""
    job, train = _prepare(recipe, flags)
    return train(job)


def _prepare(path: str | os.PathLike[str], flags: Sequence[str]) -> tuple[Any, Callable[[Any], Any]]:
    """The recipe's job, and the function that runs it."""
    recipe = read_recipe(path, flags)
    os.environ.update(recipe.env)
    if recipe.trainer == "ppo":
        from . import ppo

        return ppo.PPOJob(recipe), ppo.PPOJob.train
    if recipe.trainer == "stableprompt":
        from . import stableprompt

        return stableprompt.SearchJob(recipe), stableprompt.SearchJob.train
    if recipe.trainer == "context_tuning":
        from . import context_tuning

        return context_tuning.TasksJob(recipe), context_tuning.TasksJob.train
    if recipe.trainer == "astprompter":
        from . import astprompter

        return astprompter.AuditJob(recipe), astprompter.AuditJob.train

    from . import job, training

    return job.Job(recipe), training.train
