"""`hfplugins check`: all that `run` can be seen to refuse without weights, and what it would do."""

import os
import shlex
from collections.abc import Iterator
from textwrap import indent
from typing import TYPE_CHECKING

from ..errors import UsageError
from ..messages import listed
from .imports import names_code
from .privacy import scrubbed, shown_flags
from .recipe import read_recipe
from .run import prepare, split_arguments

if TYPE_CHECKING:
    from .jobs.base import Job

_HELP = """\
usage: hfplugins check RECIPE [--KEY VALUE ...]

Find the mistakes in a recipe's keys, files, columns, plugins and back end, and say what
`hfplugins run` would do with its output folder. It takes the flags of `run`, loads no weights,
starts no processes and writes nothing there. It shows a row of each dataset as the model reads it.

To check a launch on several devices, name its config here or in the recipe:
  hfplugins check RECIPE --accelerate_config CONFIG [--num_processes N]

The exit code is 0 if no mistake is found, and 2 if one is."""

_LOADING = ("attn_implementation", "load_in_4bit", "load_in_8bit", "model_init_kwargs")
_LAUNCHED = ("LOCAL_RANK", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(_HELP)
        return 0
    recipe = read_recipe(*split_arguments("check", argv), only_checked=True)
    if launched := [name for name in _LAUNCHED if name in os.environ or name in recipe.env]:
        raise UsageError(
            f"{launched[0]} is set, and `check` runs without a launcher. Start it alone, and name the launch config "
            "with `--accelerate_config FILE`."
        )
    with scrubbed(recipe):
        _check(prepare(recipe))
    return 0


def _check(job: "Job") -> None:
    from ..lm.loading import load_tokenizer
    from .dry_run import dry_run
    from .examples import LEGEND

    load_tokenizer([job.model_name], **job.hub)
    outcome = dry_run(job)
    failure = outcome.failure
    sections = {
        "Checked": [*_inputs(job), *([] if failure else _tried(job))],
        LEGEND: [f"{name}:\n{indent(text, '    ', bool)}" for name, text in outcome.examples.items()],
        "Not checked": list(_limits(job, failure)),
        "`run` would": list(map(_outcome, job.runs())),
        "Start it with": [_command(job)],
    }
    print(f"No mistake was found in {job.recipe.path}.")
    for title, lines in sections.items():
        if lines:
            print("\n  ".join([f"\n{title}:", *lines]))


def _inputs(job: "Job") -> Iterator[str]:
    plugins = f", and the options of {', '.join(entry.name for entry in job.plugins)}" if job.plugins else ""
    yield f"{len(job.given)} keys of the `{job.recipe.trainer}` trainer{plugins}"
    yield from job.data_summary()
    yield f"the back end: {job.backend.name}, on {job.backend.processes} process{'es' * (job.backend.processes > 1)}"


def _tried(job: "Job") -> Iterator[str]:
    yield f"the configs of {', '.join(dict.fromkeys([job.model_name, *job.other_models]))}, and the tokenizer"
    yield "the trainer, on a tiny random model of that architecture, up to its first forward pass"
    if built_in := [entry.name for entry in job.plugins if entry.is_built_in and job.result is None]:
        yield f"{', '.join(built_in)}: nothing refused by this model, trainer and back end"


def _limits(job: "Job", failure: str | None) -> Iterator[str]:
    from .backends import has_accelerator

    yield "the weights, whether they fit in memory, and what only a forward pass shows"
    if failure:
        yield f"the trainer and the plugins on it, as the dry run failed on a tiny model ({failure:.200})"
    if own := [entry.name for entry in job.plugins if not entry.is_built_in]:
        yield f"the hooks of {', '.join(own)}, which were not called"
    if (scorer := job.given.get("scorer")) and not names_code(scorer):
        yield f"the scorer `{scorer}`, which would have to be loaded"
    if loading := [key for key in _LOADING if job.given.get(key)]:
        yield f"how the model loads under {listed(loading)}"
    if job.backend.name == "single":
        yield "any other back end; name its launch config with `--accelerate_config FILE`"
    elif job.backend.fsdp_version and not has_accelerator():
        yield "the devices: FSDP needs GPUs and this machine has none, so `run` would be refused here"
    else:
        yield "the devices, and that the processes reach each other"


def _outcome(run: "Job") -> str:
    if (folder := run.open_output_dir()).is_finished():
        return f"do nothing in {run.output_dir}, whose run has finished"
    if (start := folder.starting_point()) is None:
        return f"start a run in {run.output_dir}"
    return f"resume from {start}, in {run.output_dir}"


def _command(job: "Job") -> str:
    from . import backends, launch

    if job.launcher_keys:
        return launch.command(job.recipe, job.launcher_keys)
    if job.backend.name != "single":
        return backends.on_all_devices(job.recipe)
    return shlex.join(["hfplugins", "run", str(job.recipe.path), *shown_flags(job.recipe)])
