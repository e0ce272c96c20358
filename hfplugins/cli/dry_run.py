"""A dry run: the job's real trainer and plugins on tiny random models, up to the first forward pass of training."""

import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import datasets
import torch
import transformers
from datasets import Dataset
from peft import PeftModel
from transformers import Trainer, TrainerCallback

from ..data.sources import Rows
from ..errors import UsageError
from ..integration.limits import check_node_disks
from ..integration.templates import tokenizer_of
from ..isolation import Patches
from ..plugin import BaseHost
from .examples import marked_text
from .imports import names_code
from .jobs.base import Job
from .plugins import build_plugins
from .tiny_models import TinyModels

_SAMPLED_ROWS = 64
# Settings that would reach beyond this process and its temporary folder, or need a GPU. A trainer takes those it has.
_OVERRIDES = {
    "push_to_hub": False,
    "push_to_hub_if_best_kwargs": {},
    "report_to": "none",
    "log_with": None,
    "accelerator_kwargs": {},
    "ppo_kwargs": {},
    "use_cpu": True,
    "tf32": None,
    "torch_compile": False,
    "disable_tqdm": True,
    "eval_on_start": False,
    "dataloader_num_workers": 0,
    "dataloader_prefetch_factor": None,
    "dataloader_persistent_workers": False,
    "dataloader_multiprocessing_context": None,
    "dataset_num_proc": None,
    "enable_jit_checkpoint": False,
    "model_init_kwargs": None,
    "attn_implementation": None,
    "load_in_4bit": False,
    "load_in_8bit": False,
    "scorer_label": None,
    "train_agent": True,
    "check_every": None,  # for these two, StablePrompt would generate before the plugins are set up
    "frozen_baseline": False,
}
# TRL's constructors would run the model for these, or look for a GPU. Plugins still have to see them.
_SET_AFTER_BUILDING = ("precompute_ref_log_probs", "activation_offloading")
_MODEL_KEYS = ("ref_model_name_or_path", "target", "reward_funcs", "base_model", "aligned_model")
# What could be called before any forward pass. It must not get a random model, and may cost money.
_FUNCTION_KEYS = ("target", "rollout_func", "score_fn", "scorer")


class _Stopped(BaseException):
    """Not an `Exception`, which some code would report as the user's mistake."""


def stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Stopped


class _StopCallback(TrainerCallback):
    on_train_begin = stop


@dataclass
class Outcome:
    """What a dry run showed."""

    examples: dict[str, str] = field(default_factory=dict)  # by dataset, its first row as `marked_text`
    failure: str | None = None  # why it could not get as far as the first forward pass


def dry_run(job: Job) -> Outcome:
    """Raises what `run` would before its first forward pass."""
    job.check_rows()
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as folder, _without_progress_bars():
        models = TinyModels(Path(folder))
        try:
            small = _on_tiny_models(job, models, Path(folder, "output"))
            with _without_notices():
                trainer = small.build()
            hosts = [] if job.result else _start_training(trainer, small, job)
            outcome.examples = small.examples(trainer)
            for host in hosts:
                tokenizer = tokenizer_of(trainer) if isinstance(trainer, Trainer) else host.answerer.tokenizer
                for key, batch in host.record.examples.items():
                    outcome.examples[f"plugins.{host.name}.{key}"] = marked_text(batch, tokenizer)
        except UsageError as error:
            raise UsageError(models.with_original_names(str(error))) from error
        except Exception as error:  # not every architecture can be made narrow
            outcome.failure = f"{type(error).__name__}: {error}".splitlines()[0]
    return outcome


def _on_tiny_models(job: Job, models: TinyModels, output_dir: Path) -> Job:
    def substitute(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [substitute(key, each) for each in value]
        if key in _MODEL_KEYS and not names_code(value):
            return models.path(value, job.hub | {"revision": None})
        return f"{__name__}:stop" if key in _FUNCTION_KEYS else value

    def substitutes(options: dict[str, Any]) -> dict[str, Any]:
        return {key: substitute(key, options[key]) for key in (*_MODEL_KEYS, *_FUNCTION_KEYS) if options.get(key)}

    settings = _OVERRIDES | dict.fromkeys(_SET_AFTER_BUILDING, False) | {"output_dir": str(output_dir)}
    settings |= {"model_name_or_path": models.path(job.model_name, job.hub)} | substitutes(job.given)
    built_in = [entry for entry in job.plugins if entry.is_built_in]  # a user's own callback is never called
    flags = {f"{entry.name}.{key}": value for entry in built_in for key, value in substitutes(entry.options).items()}
    recipe = replace(job.recipe, plugin_flags=job.recipe.plugin_flags | flags)
    plugins = [entry for entry in (build_plugins(recipe) if flags else job.plugins) if entry.is_built_in]
    rows = job.rows if job.own_loop else {split: _sample(each) for split, each in job.rows.items()}
    return job.runs()[0].replace(settings, recipe=recipe, plugins=plugins, rows=rows)


def _start_training(trainer: Any, small: Job, job: Job) -> list[BaseHost]:
    """The hosts of the plugins that were set up."""
    hosts: list[BaseHost] = []

    def set_up(original: Callable[[BaseHost], None], host: BaseHost) -> None:
        hosts.append(host)
        _until_stopped(original, host)

    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(stop))
        patches = stack.enter_context(Patches())
        for entry in small.plugins:  # so that the plugins after one that runs the model are set up too
            patches.wrap(entry.callback, "setup", set_up)
            patches.set(entry.callback, "state_dict", dict)  # which a set-up that was cut short cannot give
        if not isinstance(trainer, Trainer):
            trainer.add_callback(_StopCallback())
        elif job.plugins:
            is_copied = job.backend.name == "ddp" and isinstance(trainer.model, PeftModel)
            check_node_disks(trainer.args, job.backend.machines, adapter_under_ddp=is_copied)
        if not job.own_loop:
            _restore_settings(trainer, job)
        if job.own_loop or job.given.get("packing"):  # the steps that a notice would count are not the run's
            stack.enter_context(_without_notices())
        _until_stopped(trainer.train)
    return [host for host in hosts if host.record.examples]


def _restore_settings(trainer: Any, job: Job) -> None:
    """Give a trainer of TRL the steps of the whole run, with as many rows in each as all processes would have."""
    args = trainer.args
    vars(args).update({key: job.given.get(key, False) for key in _SET_AFTER_BUILDING})
    trainer.precompute_ref_logps = args.precompute_ref_log_probs
    args.gradient_accumulation_steps *= job.backend.processes
    if args.max_steps < 0:
        step = args.per_device_train_batch_size * args.gradient_accumulation_steps
        steps = math.ceil(args.num_train_epochs * math.ceil(len(job.rows["train"]) / step))
        args.dataloader_drop_last = False  # a sample need not fill a batch
        args.num_train_epochs = (steps - 0.5) / math.ceil(len(trainer.train_dataset) / step)  # which is rounded up


def _until_stopped(function: Callable[..., Any], *args: Any) -> None:
    with suppress(_Stopped):
        function(*args)


def _sample(rows: Rows) -> Rows:
    """Evenly spaced rows, in memory, so that nothing that is made of them is cached."""
    if not isinstance(rows, Dataset):
        return rows.take(_SAMPLED_ROWS)
    table = rows.with_format("arrow")[list(range(0, len(rows), math.ceil(len(rows) / _SAMPLED_ROWS)))]
    return Dataset(table, rows.info)


@contextmanager
def _without_notices() -> Iterator[None]:
    with Patches() as patches:
        patches.set(logging.getLogger("hfplugins"), "disabled", True)
        yield


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    with ExitStack() as stack:
        for library in (datasets.logging, transformers.logging):
            if library.is_progress_bar_enabled():
                library.disable_progress_bar()
                stack.callback(library.enable_progress_bar)
        yield
