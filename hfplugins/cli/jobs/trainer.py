"""`TrainerJob`: what the jobs share whose trainer is a `transformers.Trainer`."""

import os
import signal
from abc import abstractmethod
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainingArguments

from ...distributed import ranks
from ...errors import UsageError
from ...integration import limits
from ...integration.final_step import step_of_weights
from ...integration.saving import Saver, stop_at_max_steps
from ...isolation import Patches
from ...methods.random_vaccine import RandomVaccineCallback
from ...methods.vaccine import VaccineCallback
from ...plugin import Plugin
from .. import backends
from ..arguments import check_arguments, check_planned_deepspeed
from ..plugins import Entry
from ..privacy import is_public
from ..recipe import Recipe
from .base import Job

# Arguments that would start an engine or reach for the devices of a launch that is only planned.
_NOT_LAUNCHED = dict.fromkeys(["deepspeed", "fsdp", "fsdp_config", "ddp_backend", "tf32"]) | {"use_cpu": True}


class TrainerJob(Job):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        for entry in self.plugins:
            if isinstance(entry.callback, Plugin):
                self._check_plugin(entry)

    @property
    def is_planned(self) -> bool:
        """Whether this is the check of a launch, which may be for another machine."""
        return self.recipe.only_checked and self.backend.name != "single"

    @abstractmethod
    def create_trainer(self) -> Trainer: ...

    def start_processes(self) -> TrainingArguments:
        if not (backends.has_accelerator() or "use_cpu" in self.given):  # or launched processes never join each other
            self.values["use_cpu"] = self.overrides["use_cpu"] = True
        if self.is_planned:
            self.overrides |= _NOT_LAUNCHED
        args = self.fill(self.classes[1])
        backends.check_processes(self.recipe, args)
        check_arguments(args)
        if self.is_planned and self.backend.deepspeed is not None:
            check_planned_deepspeed(self.backend.deepspeed, args, self.backend.processes)
        return args

    def build(self) -> Trainer:
        backends.prepare_cpu_zero3(self.args)
        backends.check_backend(trainer := self.create_trainer())
        return trainer

    def fit(self, trainer: Trainer, checkpoint: Path | None) -> int:
        _remove_secrets(trainer.args)
        signals = _note_sigterm() if self.args.enable_jit_checkpoint else []
        with Patches() as patches:
            stop_at_max_steps(trainer, patches)  # the run may have died while it saved its model
            if not self.has_manifest:
                Saver(trainer).install(patches, checkpoint)
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            except KeyError as error:
                if error.args and str(error.args[0]).startswith("The `metric_for_best_model`"):
                    raise UsageError(error.args[0]) from error
                raise
        if any(ranks.gather(signals)) and trainer.state.global_step < trainer.state.max_steps:
            ranks.report("Stopped by SIGTERM. The same command resumes the run.")
            raise SystemExit(128 + signal.SIGTERM)
        if trainer.state.global_step == 0:
            raise UsageError(
                "The run ended without a step, so nothing is saved. With `dataloader_drop_last`, the data must fill a "
                "batch on every process."
            )
        trainer.save_state()
        return step_of_weights(trainer)

    def _check_plugin(self, entry: Entry) -> None:
        """Refuse now what the plugin would once the model is loaded and the back end has started."""
        cls: Any = type(entry.callback)
        limits.check_parallelism(self.backend.ranks_per_pass)
        if edits_gradients := cls.before_update is not Plugin.before_update:
            limits.check_optimizer(self.args.optim.value, cls.__name__)
        if edits_gradients or (entry.is_built_in and cls not in (VaccineCallback, RandomVaccineCallback)):
            self.backend.check_layout()  # those two change activations, and never read a weight
        side_data = [key for key in entry.datasets if key.endswith("_dataset")]
        if self.own_loop and entry.is_built_in and side_data and entry.options.get("alignment_steps") != 0:
            raise UsageError(
                f"`plugins.{entry.name}.{side_data[0]}`: {self.own_loop} trains on its own rows alone, so a plugin "
                "cannot bring batches."
            )


def _remove_secrets(args: TrainingArguments) -> None:
    """Take tokens out of the arguments, which the trainer pickles into every checkpoint and a push uploads."""
    if args.hub_token:
        os.environ["HF_TOKEN"], args.hub_token = args.hub_token, None
    if options := getattr(args, "model_init_kwargs", None):  # the models are loaded by now
        args.model_init_kwargs = {key: value for key, value in options.items() if is_public(key, value, ours=True)}


def _note_sigterm() -> list[int]:
    """A list that SIGTERM adds to. After its last-minute checkpoint, `train` returns as if it had finished."""
    received: list[int] = []
    trainers_handler: Any = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: Any) -> None:
        received.append(number)
        trainers_handler(number, frame)

    signal.signal(signal.SIGTERM, handle)  # the trainer puts the original back when training ends
    return received
