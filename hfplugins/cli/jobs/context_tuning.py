"""`trainer: context_tuning`: tune and score each task of a file or folder, in an output folder of its own."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import Any, Self, get_args

from accelerate import PartialState
from datasets import Dataset
from trl import ModelConfig

from ...context_tuning import frozen, saving
from ...context_tuning.answering import BaselineName
from ...context_tuning.config import ContextTuningConfig
from ...context_tuning.formatting import Format
from ...context_tuning.task import Task
from ...context_tuning.trainer import ContextTuningTrainer
from ...data.sources import digest
from ...distributed import ranks
from ...errors import UsageError
from ...lm.loading import default_dtype, find_adapter, load_config, load_tokenizer
from ...messages import explained
from .. import settings
from ..examples import marked_text
from ..models import loading_options
from ..plugins import build_plugins
from ..recipe import Recipe
from .few_shot import FewShot, Selection, read_tasks
from .task_scores import show_scores, write_results
from .trainer import TrainerJob

# The choice of data shows in a task's rows, so other tasks may join a folder later.
_CHOICE_OF_TASKS = ("dataset_name", "tasks", "splits")
_FIRST_DEFAULT_CUT = 256  # a stored run of version 0.1.0 has it without asking for it, and keeps it


@dataclass(frozen=True)
class Model:
    model_name_or_path: str | None = None
    model_revision: str = "main"
    trust_remote_code: bool = False
    dtype: str | None = None
    attn_implementation: str | None = None
    load_in_8bit: bool = False
    load_in_4bit: bool = False


class TasksJob(TrainerJob):
    """The job of all tasks, whose `runs` are copies of it with one `task` each. All are checked before any trains."""

    classes = (Selection, ContextTuningConfig, Model)
    presets = MappingProxyType({"save_strategy": "no"})
    own_loop = "Context Tuning"

    task: FewShot
    task_values: dict[str, Any]  # the settings that differ from task to task

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if self.args.eval_strategy != "no":
            raise UsageError("A task has no rows to evaluate on but its test rows. Remove `eval_strategy`.")
        tasks = read_tasks(self.fill(Selection), self.args, recipe.encoding)
        for key in ("push_to_hub", "resume_from_checkpoint"):
            if len(tasks) > 1 and self.given.get(key):
                raise UsageError(f"`{key}` is for one run, and there are {len(tasks)}. Set `tasks` and `splits`.")
        config = load_config(self.model_name, **self.hub)
        self._tokenizer = load_tokenizer([self.model_name], **self.hub)
        # The tasks share one model, unless an engine would keep it.
        self._load = cache(_load) if self.backend.deepspeed is None else _load
        self._runs = list(map(self._for_task, tasks))
        if problems := [problem for run in self._runs if (problem := run._problem(config))]:
            raise UsageError("\n".join(problems))

    def runs(self) -> list[Any]:
        return self._runs

    def data_summary(self) -> list[str]:
        return [_summary(run.task) for run in self._runs]

    def train(self) -> None:
        for run in [run for run in self._runs if not run.open_output_dir().is_finished()]:
            ranks.report(f"{_summary(run.task)}.")
            # Each task gets new plugins, and new arguments, since ZeRO-3 loads a model by the newest.
            run.replace({}, plugins=build_plugins(self.recipe)).run()
        if ranks.rank() == 0:
            show_scores([run.output_dir for run in self._runs if run.task.test])
        PartialState().destroy_process_group()

    def describe(self) -> dict[str, Any]:
        description, defaults = super().describe(), settings.defaults([Selection])
        for name, rows in {"demonstrations": self.task.demonstrations, "test": self.task.test}.items():
            description["data"][name] = digest(Dataset.from_list(list(map(asdict, rows)))) if rows else "none"
        return description | {"settings": self.values | {k: defaults[k] for k in _CHOICE_OF_TASKS} | self.task_values}

    def create_trainer(self) -> ContextTuningTrainer:
        name, args = self.model_name, self.args
        model = self._load(replace(keys := self.fill(Model), dtype=keys.dtype or default_dtype(args.device)))
        rows = self.task.demonstrations
        trainer = ContextTuningTrainer(model, args, rows, processing_class=self._tokenizer, callbacks=self.callbacks)
        trainer.task.classes = self.task.classes or trainer.task.classes
        if find_adapter(name, **self.hub) is None:  # a loaded model does not know its revision
            trainer.model.active_peft_config.revision = self.given.get("model_revision")
        return trainer

    def examples(self, trainer: ContextTuningTrainer) -> dict[str, str]:
        question, answer = trainer.task.context.pairs[0]
        batch = {"input_ids": [question + answer], "completion_mask": [[0] * len(question) + [1] * len(answer)]}
        return {"demonstrations": marked_text(batch, trainer.processing_class)}

    def save(self, trainer: ContextTuningTrainer) -> None:
        trainer.save_model()
        if test := self.task.test:
            outputs = {way: trainer.predict(test, baseline=way) for way in get_args(BaselineName)}
            outputs["tuned"] = trainer.predict(test)
            if ranks.rank() == 0:
                write_results(self.output_dir, self.task, self._cuts(trainer.task), outputs)

    def _for_task(self, task: FewShot) -> Self:
        folder = self.output_dir / task.task / str(task.split)
        values: dict[str, Any] = {"output_dir": str(folder)}
        if not (task.demonstrations[0].options or self.args.use_chat_template or "example_separator" in self.given):
            values["example_separator"] = "\n"  # which ends a generated answer
        saved = ranks.broadcast(saving.newest_record(folder)) or {}
        if saved.get("max_example_tokens") == _FIRST_DEFAULT_CUT and "max_example_tokens" not in self.given:
            values["max_example_tokens"] = _FIRST_DEFAULT_CUT
        return self.replace(values, task=task, task_values=values)

    def _problem(self, model_config: Any) -> str | None:
        try:
            form = Format(self._tokenizer, self.args)
            task = Task(self.task.demonstrations, form, self.args, model_config, report=lambda _: None)
            task.classes = self.task.classes or task.classes
            self._cuts(task)
        except UsageError as error:
            return f"{self.task.task}, split {self.task.split}: {error}"
        return None

    def _cuts(self, task: Task) -> dict[str, list[bool]]:
        """Whether each demonstration and each test row is cut."""
        test = task.queries("test_dataset", self.task.test, labelled=True)[1] if self.task.test else []
        return {"demonstrations": [each.is_cut for each in task.demonstrations], "test": [each.is_cut for each in test]}


def _load(keys: Model) -> Any:
    hub = {"revision": keys.model_revision, "trust_remote_code": keys.trust_remote_code}
    config = ModelConfig(**{key: value for key, value in asdict(keys).items() if key != "trust_remote_code"})
    with explained(f"Cannot load the model `{keys.model_name_or_path}`", OSError, ValueError, ImportError):
        return frozen.load(str(keys.model_name_or_path), **loading_options(config, hub))


def _summary(task: FewShot) -> str:
    rows = f"{len(task.demonstrations)} demonstrations, and {len(task.test)} test rows to score"
    return f"{task.task}, split {task.split}: {rows}"
