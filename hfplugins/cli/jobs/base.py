"""`Job`: what the recipes of all trainers share, from their keys to the saved model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

from safetensors import SafetensorError
from transformers import TrainerCallback
from transformers.utils import is_bitsandbytes_available

from ...data.sources import Rows, digest, summary
from ...distributed.limits import check_own_loop
from ...errors import UsageError
from ...messages import explained
from .. import backends, launch, settings
from ..input_files import InputFiles
from ..output_dir import OutputDir, check_writable
from ..plugins import Entry, build_plugins
from ..recipe import Recipe

# Settings, and options of built-in plugins, that may name a file or a model.
_FILE_KEYS = (
    "chat_template_path",
    "fsdp_config",
    "accelerator_config",
    "scorer",
    "judge",
    "base_model",
    "aligned_model",
)


class Job(ABC):
    """A recipe, checked against its trainer. The constructor reads the data and loads no model; `build` does that."""

    classes: ClassVar[tuple[type, ...]]  # whose fields are the recipe's keys; the second is the trainer's config
    needed: ClassVar[tuple[str, ...]] = ("model_name_or_path", "dataset_name", "output_dir")
    presets: ClassVar[Mapping[str, Any]] = MappingProxyType({})  # defaults other than those of the classes
    own_loop: ClassVar[str | None] = None  # the trainer's name, if it is ours

    has_manifest = True  # whether its checkpoints hold state of ours
    result: str | None = None  # the file that it leaves, if it trains no model

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.given, self.launcher_keys = settings.read_settings(recipe, self.classes)
        self.values = settings.defaults(self.classes) | {**self.presets, **self.given}
        self.overrides: dict[str, Any] = {}  # values that the trainer gets in place of those
        if recipe.only_checked:
            self.backend = backends.find_backend(launch.launch_options(self.launcher_keys), self.values)
        else:
            launch.honour_keys(recipe, self.launcher_keys)
            self.backend = backends.running(self.values)
        settings.require(recipe, self.given, *self.needed)
        if self.own_loop:
            other = bool(self.backend.fsdp_version) or self.backend.megatron or self.backend.ranks_per_pass > 1
            check_own_loop(self.own_loop, other_backend=other)
        if any(self.given.get(key) for key in ("load_in_4bit", "load_in_8bit")) and not is_bitsandbytes_available():
            raise UsageError("`load_in_4bit` and `load_in_8bit` need bitsandbytes, which is not installed.")
        self.hub = {"revision": self.values["model_revision"], "trust_remote_code": self.values["trust_remote_code"]}
        self.other_models: list[str] = []
        self.rows: dict[str, Rows] = {}
        self.args = self.start_processes()
        self.fill(self.classes[2])  # which checks the model's keys
        check_writable(self.output_dir)
        self.plugins: list[Entry] = build_plugins(recipe)

    @abstractmethod
    def start_processes(self) -> Any:
        """Join the launch's processes, and return the trainer's checked config."""

    @abstractmethod
    def build(self) -> Any:
        """Load the models and return the trainer, with the plugins as its callbacks."""

    @abstractmethod
    def fit(self, trainer: Any, checkpoint: Path | None) -> int:
        """Train, save the trainer's state, and return the step whose weights the model then holds."""

    @abstractmethod
    def examples(self, trainer: Any) -> dict[str, str]:
        """By dataset, the first of the trainer's own rows as `marked_text`."""

    def check_rows(self) -> None:  # noqa: B027
        """Refuse, before a model loads, rows that its chat template would spoil. Our own trainers do so themselves."""

    def save(self, trainer: Any) -> None:
        trainer.save_model()  # which also pushes, if the recipe asks for that

    @property
    def model_name(self) -> str:
        return (self.values | self.overrides)["model_name_or_path"]

    @property
    def output_dir(self) -> Path:
        return Path(self.args.output_dir).expanduser()

    @property
    def callbacks(self) -> list[TrainerCallback]:
        return [entry.callback for entry in self.plugins]

    @property
    def datasets(self) -> dict[str, Rows]:
        return self.rows | {f"plugins.{e.name}.{key}": rows for e in self.plugins for key, rows in e.datasets.items()}

    def fill(self, cls: type) -> Any:
        """An instance of one of `classes`."""
        return settings.fill(cls, {**self.presets, **self.given, **self.overrides})

    def replace(self, overrides: Mapping[str, Any], **attributes: Any) -> Self:
        """A copy with these settings and attributes in place of the recipe's."""
        job = copy.copy(self)
        vars(job).update(attributes, overrides={**self.overrides, **overrides})
        job.args = job.fill(self.classes[1])
        return job

    def runs(self) -> list[Self]:
        """The jobs that this one consists of, each with an output folder of its own."""
        return [self]

    def train(self) -> Any:
        """Carry the job out and leave the process group. Returns the trainer, or None if the run had finished."""
        if (trainer := self.run()) is not None:
            trainer.accelerator.end_training()
        return trainer

    def run(self) -> Any:
        """Start or resume in `output_dir`, train, save, and mark the run as finished."""
        folder = self.open_output_dir()
        if folder.is_finished():
            return None
        with folder.locked():
            checkpoint = folder.starting_point()
            self.check_rows()
            with explained("A file of weights is cut short, or is only a Git LFS pointer", SafetensorError):
                trainer = self.build()
            folder.begin(checkpoint)
            kept = self.fit(trainer, checkpoint)
            folder.finish(lambda: self.save(trainer), trainer.state.global_step, kept)
        return trainer

    def open_output_dir(self) -> OutputDir:
        return OutputDir(self.output_dir, self.describe(), has_manifest=self.has_manifest, result=self.result)

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        # A user's own callback is left out, since a file that it names may be one that it writes.
        options = [self.given, *(entry.options for entry in self.plugins if entry.is_built_in)]
        named = [*self.other_models, *(each.get(key) for each in options for key in _FILE_KEYS)]
        revisions = dict.fromkeys(name for name in named if name and isinstance(name, str))
        launched = {"processes": self.backend.processes, "backend": self.backend.name}
        return {
            "trainer": self.recipe.trainer,
            "settings": self.values,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "given": [*self.given, *(f"plugins.{entry.name}.{key}" for entry in self.plugins for key in entry.given)],
            "models": [self.model_name],
            "data": {name: digest(rows) for name, rows in self.datasets.items()},
            "files": InputFiles(revisions | {self.model_name: self.hub["revision"]}),
            "launch": launched | ({"DeepSpeed config": self.backend.deepspeed} if self.backend.deepspeed else {}),
            "env": sorted(self.recipe.env),  # names only: the values may be keys
        }

    def data_summary(self) -> list[str]:
        return [summary(name, rows) for name, rows in self.datasets.items()]
