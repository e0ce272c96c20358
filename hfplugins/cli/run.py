"""`hfplugins run`. The libraries are imported late, because they read the recipe's `env` on import."""

import os
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..versions import require
from .privacy import scrubbed
from .recipe import Recipe, read_recipe
from .values import check_known

if TYPE_CHECKING:
    from .jobs.base import Job

# The module and the class for each value of `trainer`.
JOBS = {
    "sft": ("sft_and_dpo", "SFTJob"),
    "dpo": ("sft_and_dpo", "DPOJob"),
    "ppo": ("ppo", "PPOJob"),
    "stableprompt": ("stableprompt", "SearchJob"),
    "context_tuning": ("context_tuning", "TasksJob"),
    "astprompter": ("astprompter", "AuditJob"),
}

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
`hfplugins check` takes the same arguments, and finds mistakes without loading weights.

On several devices:
  accelerate launch --config_file CONFIG -m hfplugins run RECIPE"""


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(_HELP)
    else:
        run(*split_arguments("run", argv))
    return 0


def split_arguments(command: str, argv: list[str]) -> tuple[str, list[str]]:
    if not argv or argv[0].startswith("-"):
        raise UsageError(f"The recipe comes first: hfplugins {command} RECIPE [--KEY VALUE ...]")
    return argv[0], argv[1:]


def run(recipe: str | os.PathLike[str], flags: Sequence[str] = ()) -> Any:
    """Train or resume, save the model, and return the trainer. None if the run had finished, or is one of tasks."""
    with scrubbed(read := read_recipe(recipe, flags)):
        return prepare(read).train()


def prepare(recipe: Recipe) -> "Job":
    module, name = JOBS[check_known("trainer", recipe.trainer, JOBS)]
    require("A recipe")
    os.environ.update(recipe.env)
    return getattr(import_module(f".jobs.{module}", __package__), name)(recipe)
