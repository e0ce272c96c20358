"""What the jobs of all trainers share. Making one checks all that needs no model, and `build` loads that."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

from transformers.utils import is_bitsandbytes_available

from ...data.sources import Rows, digest, summary
from ...distributed.limits import check_own_loop
from ...errors import UsageError
from ...integration import limits
from ...messages import explained
from ...methods.random_vaccine import RandomVaccineCallback
from ...methods.vaccine import VaccineCallback
from ...plugin import Plugin
from .. import backends, launch, settings
from ..arguments import check_arguments, check_planned_deepspeed
from ..models import fingerprint
from ..named_files import NamedFiles
from ..plugins import Entry, build_plugins
from ..recipe import Recipe

# Arguments that would start an engine or reach for the devices of a launch that is only planned.
_NOT_LAUNCHED = {
    "deepspeed": None,
    "fsdp": None,
    "fsdp_config": None,
    "ddp_backend": None,
    "tf32": None,
    "use_cpu": True,
}
# Settings and options of built-in plugins that may name a file or a model.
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
    classes: ClassVar[tuple[type, ...]]  # whose fields are the recipe's keys; the second is the trainer's config
    needed: ClassVar[tuple[str, ...]] = ("model_name_or_path", "dataset_name", "output_dir")
    presets: ClassVar[Mapping[str, Any]] = MappingProxyType({})  # defaults other than those of the classes
    own_loop: ClassVar[str | None] = None  # the trainer's name, if it is ours

    output_dir: Path
    resume_from: bool | str | None
    saves_only_model = False
    has_own_state = True
    trains = True
    tries_best_metric = False
    result: str | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.given, self.launcher_keys = settings.read_settings(recipe, self.classes)
        self._values = {**self.presets, **self.given}
        if recipe.only_checked:
            self.backend = backends.find_backend(launch.launch_options(self.launcher_keys), self._with_defaults())
        else:
            launch.honour_keys(recipe, self.launcher_keys)
            self.backend = backends.running(self._with_defaults())
        self.is_planned = recipe.only_checked and self.backend.name != "single"  # perhaps for another machine
        settings.require(recipe, self.given, *self.needed)
        if self.own_loop:
            other = bool(self.backend.fsdp_version) or self.backend.megatron or self.backend.ranks_per_pass > 1
            check_own_loop(self.own_loop, other_backend=other)
        if any(self.given.get(key) for key in ("load_in_4bit", "load_in_8bit")) and not is_bitsandbytes_available():
            raise UsageError("`load_in_4bit` and `load_in_8bit` need bitsandbytes, which is not installed.")
        self.hub = {
            "revision": self.given.get("model_revision", "main"),
            "trust_remote_code": self.given.get("trust_remote_code", False),
        }
        self.other_models: list[str] = []
        self.plugins: list[Entry] = []
        self.rows: dict[str, Rows] = {}

    @abstractmethod
    def build(self) -> Any:
        """Load the model and return the trainer, with the plugins as its callbacks."""

    @abstractmethod
    def train(self) -> Any: ...

    @property
    def model_name(self) -> str:
        return self._values["model_name_or_path"]

    def replace(self, values: Mapping[str, Any], **attributes: Any) -> Self:
        """A copy that builds its trainer with these settings and attributes in place of the recipe's."""
        job = copy.copy(self)
        vars(job).update(attributes, _values={**self._values, **values})
        return job

    def fill(self, cls: type, **values: Any) -> Any:
        return settings.fill(cls, self._values | values)

    def runs(self) -> list[Any]:
        """Each has an output folder of its own."""
        return [self]

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        options = [f"plugins.{entry.name}.{key}" for entry in self.plugins for key in entry.given]
        launched = {"processes": self.backend.processes, "backend": self.backend.name}
        return {
            "trainer": self.recipe.trainer,
            "settings": self._with_defaults(),
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "given": [*self.given, *options],
            "model": fingerprint(self.model_name),
            "data": {name: digest(rows) for name, rows in self._deciding_rows().items()},
            "files": self._named_files(),
            "launch": launched | ({"DeepSpeed config": self.backend.deepspeed} if self.backend.deepspeed else {}),
        }

    def data_summary(self) -> list[str]:
        return [summary(name, rows) for name, rows in self._datasets().items()]

    def _named_files(self) -> NamedFiles:
        """A user's own callback is left out, since a file that it names may be one that it writes."""
        options = [self.given, *(entry.options for entry in self.plugins if entry.is_built_in)]
        names = [*self.other_models, *(each[key] for each in options for key in _FILE_KEYS if key in each)]
        others = dict.fromkeys(name for name in names if isinstance(name, str) and name)
        return NamedFiles(others | {self.model_name: self.hub["revision"]}, self._streamed_files())

    def _streamed_files(self) -> list[Path]:
        return []

    def _deciding_rows(self) -> dict[str, Rows]:
        return self._datasets()

    def _datasets(self) -> dict[str, Rows]:
        return self.rows | {f"plugins.{e.name}.{key}": rows for e in self.plugins for key, rows in e.datasets.items()}

    def _with_defaults(self) -> dict[str, Any]:
        return settings.defaults(self.classes) | self._values

    def _choose_folder(self, name: str) -> None:
        self.output_dir = Path(name).expanduser()
        with explained(f"`output_dir` is {name:.200}", OSError):
            nearest = next(path for path in (self.output_dir, *self.output_dir.absolute().parents) if path.exists())
        if nearest.is_dir() and nearest != self.output_dir and not os.access(nearest, os.W_OK | os.X_OK):
            raise UsageError(f"`output_dir` is {name}, which cannot be made: {nearest} is not writable.")


class TrainerJob(Job):
    """Its trainer is a `transformers.Trainer`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if not backends.has_accelerator():  # without `use_cpu`, launched processes never join each other
            self._values.setdefault("use_cpu", True)
        self.args: Any = self.fill(self.classes[1])
        args = self.args
        backends.check_processes(recipe, args)
        check_arguments(args)
        self._choose_folder(args.output_dir)
        self.resume_from, self.saves_only_model = args.resume_from_checkpoint, args.save_only_model
        self.plugins = build_plugins(recipe)
        if self.is_planned and self.backend.deepspeed is not None:
            check_planned_deepspeed(self.backend.deepspeed, args, self.backend.processes)
        for entry in self.plugins:
            if isinstance(entry.callback, Plugin):
                self._check_plugin(entry)

    def replace(self, values: Mapping[str, Any], **attributes: Any) -> Self:
        job = super().replace(values, **attributes)
        job.args = job.fill(self.classes[1])
        job.output_dir = Path(job.args.output_dir)
        return job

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

    def fill(self, cls: type, **values: Any) -> Any:
        return super().fill(cls, **(_NOT_LAUNCHED if self.is_planned else {}) | values)
