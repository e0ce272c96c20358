"""From a recipe to a trainer, in two parts: all that can be checked without a model, then the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import trl
from transformers import Trainer, TrainingArguments
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from ..core import ranks
from ..core.errors import UsageError
from ..core.plugin import Plugin
from . import launch, settings
from .data import Formats, check_columns, digest, read_training_data
from .messages import explained
from .models import fingerprint, model_arguments
from .plugins import Entry, build_plugins, built_in
from .recipe import Recipe
from .values import check_known

_SUPERVISED = (("messages",), ("prompt", "completion"), ("input_ids",))
_OTHER_TRAINERS = ("ppo", "stableprompt", "context_tuning", "astprompter")
_PREFERENCES = (("chosen", "rejected"),)


@dataclass(frozen=True)
class Kind:
    """A value of `trainer:`. Classes go by their names in TRL, so that only the chosen ones are imported."""

    trainer: str
    config: str
    formats: Callable[[Any], Formats]  # of the training data, given the config
    side_formats: Formats  # of a built-in plugin's data

    @property
    def classes(self) -> tuple[type, ...]:
        return ScriptArguments, getattr(trl, self.config), ModelConfig, DatasetMixtureConfig


def _sft_formats(args: Any) -> Formats:
    return (*_SUPERVISED, (args.dataset_text_field,), ("conversations",))


KINDS = {
    "sft": Kind("SFTTrainer", "SFTConfig", _sft_formats, _SUPERVISED),
    "dpo": Kind("DPOTrainer", "DPOConfig", lambda args: _PREFERENCES, _PREFERENCES + _SUPERVISED),
}


class Job:
    """A recipe whose settings, plugins and data are checked and loaded. No model is, until `build`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._kind = KINDS[check_known("trainer", recipe.trainer, [*KINDS, *_OTHER_TRAINERS])]
        self._given = settings.read_settings(recipe, self._kind.classes)
        if not self._given.get("model_name_or_path"):
            raise UsageError(f"{recipe.path} names no model. Set `model_name_or_path` to a folder or a Hub name.")
        if not launch.has_accelerator():  # without `use_cpu`, launched processes never join each other
            self._given.setdefault("use_cpu", True)
        self._script, args, self._model, mixture = (settings.fill(cls, self._given) for cls in self._kind.classes)
        self.args: TrainingArguments = args
        launch.check_processes(recipe, self.args)
        launch.check_loggers(self.args.report_to)
        self.plugins: list[Entry] = build_plugins(recipe)
        self.output_dir = Path(args.output_dir)
        self.resume_from = args.resume_from_checkpoint
        self.saves_only_model = args.save_only_model
        self.has_own_state = any(isinstance(entry.callback, Plugin) for entry in self.plugins)
        if mixture.datasets and self._script.dataset_name:
            ranks.report("The recipe has both `datasets` and `dataset_name`. As in TRL, `dataset_name` is ignored.")
        self._train, self._eval = read_training_data(self._script, mixture, self.args)
        self._check_data("The `datasets` mixture" if mixture.datasets else self._script.dataset_name)

    def build(self) -> Trainer:
        """Load the model and return the trainer, with the plugins as its callbacks."""
        launch.prepare_cpu_zero3(self.args)
        model = model_arguments(self._model, self.args, self._given)
        with explained(f"{self._kind.trainer} cannot be built", ValueError, OSError, ImportError):
            trainer = getattr(trl, self._kind.trainer)(
                args=self.args,
                train_dataset=self._train,
                eval_dataset=self._eval,
                callbacks=[entry.callback for entry in self.plugins],
                **model,
            )
        launch.check_backend(trainer)
        if self._script.ignore_bias_buffers:
            masks = [name for name, buffer in trainer.model.named_buffers() if buffer.dtype == torch.bool]
            trainer.model._ddp_params_and_buffers_to_ignore = masks
        return trainer

    def save(self, trainer: Trainer) -> None:
        trainer.save_model()  # which also pushes, if the recipe asks for that

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        side_data = {f"plugins.{e.name}.{key}": rows for e in self.plugins for key, rows in e.datasets.items()}
        return {
            "trainer": self.recipe.trainer,
            "settings": settings.defaults(self._kind.classes) | self._given,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "model": fingerprint(self._model.model_name_or_path),
            "data": {name: digest(rows) for name, rows in {"train": self._train, **side_data}.items()},
            "launch": {"processes": self.args.world_size, "backend": launch.backend_name(self.args)},
        }

    def _check_data(self, source: str) -> None:
        for rows in (self._train, self._eval):
            if rows is not None:
                check_columns(source, rows, f"The `{self.recipe.trainer}` trainer", self._kind.formats(self.args))
        for entry in self.plugins:
            if entry.source in built_in():  # a user's own plugin may read any columns
                for key, rows in entry.datasets.items():
                    if key.endswith("_dataset"):
                        reader = f"`plugins.{entry.name}.{key}`"
                        check_columns(entry.options[key], rows, reader, self._kind.side_formats)
