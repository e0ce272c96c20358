"""`hfplugins run`. The libraries are imported late, because they read the recipe's `env` on import."""

import os
import signal
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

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

    from ..core import ranks
    from .outputs import Outputs

    outputs = Outputs(job)
    if outputs.is_finished():
        ranks.report(f"The run in {job.output_dir} has already finished. To train again, choose another `output_dir`.")
        return None
    start = outputs.starting_point()
    trainer = job.build()
    outputs.record(finished=False)
    if start is not None:
        ranks.report(f"Resuming from {start}.")
    signals = _note_sigterm() if job.args.enable_jit_checkpoint else []
    trainer.train(resume_from_checkpoint=start and str(start))
    if any(ranks.gather(signals)) and trainer.state.global_step < trainer.state.max_steps:
        ranks.report("Stopped by SIGTERM. The same command resumes the run.")
        raise SystemExit(128 + signal.SIGTERM)
    trainer.save_model()  # which also pushes, if the recipe asks for that
    ranks.barrier()
    outputs.record(finished=True)
    ranks.report(f"Finished after {trainer.state.global_step} steps. The model is in {job.output_dir}.")
    trainer.end()
    return trainer


def _prepare(path: str | os.PathLike[str], flags: Sequence[str]) -> "Job":
    recipe = read_recipe(path, flags)
    os.environ.update(recipe.env)

    from .job import Job

    return Job(recipe)


def _note_sigterm() -> list[int]:
    """A list that SIGTERM adds to. After its last-minute checkpoint, `train` returns as if it had finished."""
    received: list[int] = []
    trainers_handler: Any = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: Any) -> None:
        received.append(number)
        trainers_handler(number, frame)

    signal.signal(signal.SIGTERM, handle)  # the trainer puts the original back when training ends
    return received
