"""`trainer: context_tuning`: tune and score each task of a file or folder, in an output folder of its own."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, get_args

from accelerate import PartialState
from datasets import Dataset

from ...context_tuning import frozen, saving
from ...context_tuning.answering import BaselineName
from ...context_tuning.config import ContextTuningConfig
from ...context_tuning.formatting import Format
from ...context_tuning.task import Task
from ...context_tuning.trainer import ContextTuningTrainer
from ...data.sources import digest
from ...distributed import ranks
from ...errors import UsageError
from ...lm.loading import load_tokenizer
from ...messages import explained
from .. import backends, settings, training
from ..models import find_base
from ..outputs import Outputs
from ..plugins import Entry, build_plugins
from ..recipe import Recipe
from .base import TrainerJob
from .few_shot import FewShot, Selection, read_tasks
from .task_scores import show_scores, write_results

# The choice of data shows in a task's rows, so other tasks may join a folder later.
_CHOICE_OF_TASKS = ("dataset_name", "tasks", "splits")
_FIRST_DEFAULT_CUT = 256  # a stored run of version 0.1.0 has it without asking for it, and keeps it


@dataclass
class Model:
    model_name_or_path: str | None = None
    model_revision: str = "main"
    trust_remote_code: bool = False
    dtype: str | None = None
    attn_implementation: str | None = None


class TasksJob(TrainerJob):
    """All tasks are checked first, down to their lengths."""

    classes = (Selection, ContextTuningConfig, Model)
    presets = MappingProxyType({"save_strategy": "no"})
    own_loop = "Context Tuning"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if self.args.eval_strategy != "no":
            raise UsageError("A task has no rows to evaluate on but its test rows. Remove `eval_strategy`.")
        tasks = read_tasks(self.fill(Selection), self.args, recipe.encoding)
        for key in ("push_to_hub", "resume_from_checkpoint"):
            if len(tasks) > 1 and self.given.get(key):
                raise UsageError(f"`{key}` is for one run, and there are {len(tasks)}. Set `tasks` and `splits`.")
        self.adapter, config = find_base(self.model_name, self.hub)
        self.tokenizer = load_tokenizer([self.model_name, config.name_or_path], **self.hub)
        load = self._load if self.backend.deepspeed is not None else cache(self._load)  # an engine keeps its model
        self._runs = [TaskRun(self, task, load) for task in tasks]
        if problems := [problem for run in self._runs if (problem := run.problem(config))]:
            raise UsageError("\n".join(problems))

    def runs(self) -> list[Any]:
        return self._runs

    def data_summary(self) -> list[str]:
        return [run.summary for run in self._runs]

    def build(self) -> ContextTuningTrainer:
        """The first task's."""
        return TaskRun(self, self._runs[0].task, self._load).build(self.plugins)

    def train(self) -> None:
        for run in self._runs:
            Outputs(run).require_same_if_finished()
        for run in self._runs:
            ranks.report(f"{run.summary}.")
            training.fit(run)
        if ranks.index() == 0:
            show_scores([run.output_dir for run in self._runs if run.task.test])
        PartialState().destroy_process_group()

    def _load(self) -> Any:
        model = self.fill(Model)
        dtype = model.dtype or ("auto" if backends.has_accelerator() else "float32")
        with explained(f"Cannot load the model `{self.model_name}`", OSError, ValueError, ImportError):
            return frozen.load(self.model_name, dtype=dtype, attn_implementation=model.attn_implementation, **self.hub)


class TaskRun:
    """One split of one task."""

    has_own_state = True
    tries_best_metric = False
    result: str | None = None

    def __init__(self, job: TasksJob, task: FewShot, load: Callable[[], Any]) -> None:
        self._job, self.recipe, self.task, self._load = job, job.recipe, task, load
        self._name = f"{task.task}, split {task.split}"
        self.summary = (
            f"{self._name}: {len(task.demonstrations)} demonstrations, and {len(task.test)} test rows to score"
        )
        self.output_dir = job.output_dir / task.task / str(task.split)
        self._own: dict[str, Any] = {"output_dir": str(self.output_dir)}
        if not (task.demonstrations[0].options or job.args.use_chat_template or "example_separator" in job.given):
            self._own["example_separator"] = "\n"  # which ends a generated answer
        saved = ranks.gather(saving.newest_record(self.output_dir))[0] or {}
        if saved.get("max_example_tokens") == _FIRST_DEFAULT_CUT and "max_example_tokens" not in job.given:
            self._own["max_example_tokens"] = _FIRST_DEFAULT_CUT
        self.args = job.fill(ContextTuningConfig, **self._own)
        self.resume_from, self.saves_only_model = job.resume_from, job.saves_only_model

    def problem(self, model_config: Any) -> str | None:
        try:
            form = Format(self._job.tokenizer, self.args)
            self._cuts(Task(self.task.demonstrations, form, self.args, model_config, report=lambda _: None))
        except UsageError as error:
            return f"{self._name}: {error}"
        return None

    def _cuts(self, task: Task) -> dict[str, list[bool]]:
        test = task.queries("test_dataset", self.task.test, labelled=True)[1] if self.task.test else []
        return {"demonstrations": [each.is_cut for each in task.demonstrations], "test": [each.is_cut for each in test]}

    def describe(self) -> dict[str, Any]:
        return self._description

    @cached_property
    def _description(self) -> dict[str, Any]:
        whole, defaults = self._job.describe(), settings.defaults([Selection])
        data = {"demonstrations": self.task.demonstrations, "test": self.task.test}
        digests = {
            k: digest(Dataset.from_list(list(map(asdict, rows)))) if rows else "none" for k, rows in data.items()
        }
        own = {key: defaults[key] for key in _CHOICE_OF_TASKS} | self._own
        return whole | {"settings": whole["settings"] | own, "data": whole["data"] | digests}

    def build(self, plugins: list[Entry] | None = None) -> ContextTuningTrainer:
        job = self._job
        args = job.fill(ContextTuningConfig, **self._own)  # ZeRO-3 loads a model by the newest arguments
        backends.prepare_cpu_zero3(args)
        callbacks = [entry.callback for entry in (build_plugins(self.recipe) if plugins is None else plugins)]
        rows = self.task.demonstrations
        trainer = ContextTuningTrainer(self._load(), args, rows, processing_class=job.tokenizer, callbacks=callbacks)
        backends.check_backend(trainer)
        if job.adapter is None:  # a loaded model does not know its revision
            trainer.model.active_peft_config.revision = job.given.get("model_revision")
        return trainer

    def save(self, trainer: ContextTuningTrainer) -> None:
        trainer.save_model()
        if test := self.task.test:
            outputs = {way: trainer.predict(test, baseline=way) for way in get_args(BaselineName)}
            outputs["tuned"] = trainer.predict(test)
            if ranks.index() == 0:
                write_results(self.output_dir, self.task, self._cuts(trainer.task), outputs)
