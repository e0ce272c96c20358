"""`trainer: context_tuning`: tune and score each task of a file or folder, in an output folder of its own."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from accelerate import PartialState
from datasets import Dataset
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoConfig

from ..context_tuning import frozen
from ..context_tuning.answering import BaselineName
from ..context_tuning.config import ContextTuningConfig
from ..context_tuning.task import Task
from ..context_tuning.trainer import ContextTuningTrainer
from ..core import checkpoint, ranks
from ..core.errors import UsageError
from ..core.loading import load_tokenizer
from . import launch, settings, training
from .data import digest
from .few_shot import FewShot, Selection, read_tasks
from .messages import explained
from .models import find_adapter, fingerprint
from .outputs import Outputs
from .plugins import build_plugins
from .recipe import Recipe

FORMAT_VERSION = 1
SCORES, PREDICTIONS = "scores.json", "predictions.json"
_WAYS = {"zero_shot": "Zero-shot", "icl": "ICL", "tuned": "Tuned"}


@dataclass
class Model:
    model_name_or_path: str | None = None
    model_revision: str = "main"
    trust_remote_code: bool = False
    dtype: str | None = None
    attn_implementation: str | None = None


_CLASSES = (Selection, ContextTuningConfig, Model)


class TasksJob:
    """A recipe whose settings and tasks are all checked, down to their lengths. No model is loaded, until `build`."""

    def __init__(self, recipe: Recipe) -> None:
        given = {"save_strategy": "no"} | settings.read_settings(recipe, _CLASSES)
        settings.require(recipe, given, "model_name_or_path", "dataset_name", "output_dir")
        if not launch.has_accelerator():
            given.setdefault("use_cpu", True)
        selection, args, self._model = (settings.fill(cls, given) for cls in _CLASSES)
        launch.check_processes(recipe, args)
        launch.check_loggers(args.report_to)
        if args.eval_strategy != "no":
            raise UsageError("A task has no rows to evaluate on but its test rows. Remove `eval_strategy`.")
        tasks = read_tasks(selection, args)
        for key in ("push_to_hub", "resume_from_checkpoint"):
            if len(tasks) > 1 and given.get(key):
                raise UsageError(f"`{key}` is for one run, and there are {len(tasks)}. Set `tasks` and `splits`.")
        build_plugins(recipe)
        name = base = self._model.model_name_or_path
        self._hub = hub = {"revision": self._model.model_revision, "trust_remote_code": self._model.trust_remote_code}
        if adapter := find_adapter(name, hub):
            base, hub = adapter.base_model_name_or_path, hub | {"revision": adapter.revision}
        with explained(f"Cannot load the model `{base}`", OSError, ValueError):
            config = AutoConfig.from_pretrained(base, **hub)
        tokenizer = load_tokenizer([name, base], **self._hub)
        load = self._load if args.deepspeed_plugin is not None else cache(self._load)  # an engine keeps its model
        self._runs = [TaskRun(recipe, given, task, tokenizer, load) for task in tasks]
        if problems := [problem for run in self._runs if (problem := run.problem(config))]:
            raise UsageError("\n".join(problems))

    def build(self) -> ContextTuningTrainer:
        """The first task's."""
        return self._runs[0].build()

    def train(self) -> None:
        for run in self._runs:
            Outputs(run).require_same_if_finished()
        for run in self._runs:
            ranks.report(f"{run.name}: {run.sizes}.")
            training.fit(run)
        if ranks.index() == 0:
            _show([_read_scores(run.output_dir / SCORES) for run in self._runs if run.is_scored])
        PartialState().destroy_process_group()

    def _load(self) -> Any:
        model = self._model
        dtype = model.dtype or ("auto" if launch.has_accelerator() else "float32")
        with explained(f"Cannot load the model `{model.model_name_or_path}`", OSError, ValueError, ImportError):
            options = {"dtype": dtype, "attn_implementation": model.attn_implementation, **self._hub}
            return frozen.load(model.model_name_or_path, **options)


class TaskRun:
    """One split of one task."""

    has_own_state = True

    def __init__(
        self, recipe: Recipe, given: dict[str, Any], task: FewShot, tokenizer: Any, load: Callable[[], Any]
    ) -> None:
        self.recipe, self._task, self._tokenizer, self._load = recipe, task, tokenizer, load
        self.name, self.is_scored = f"{task.task}, split {task.split}", bool(task.test)
        self.sizes = f"{len(task.demonstrations)} demonstrations, and {len(task.test)} test rows to score"
        self.output_dir = Path(given["output_dir"], task.task, str(task.split))
        self._test = task.test
        self._given = {key: value for key, value in given.items() if key not in ("dataset_name", "tasks", "splits")}
        self._given["output_dir"] = str(self.output_dir)
        if not (task.demonstrations[0].options or given.get("use_chat_template")):
            self._given.setdefault("example_separator", "\n")  # which ends a generated answer
        self.args = settings.fill(ContextTuningConfig, self._given)
        self.resume_from, self.saves_only_model = self.args.resume_from_checkpoint, self.args.save_only_model

    def problem(self, model_config: Any) -> str | None:
        try:
            task = Task(self._task.demonstrations, self._tokenizer, self.args, model_config, report=lambda _: None)
            if self._test:
                task.queries("test_dataset", self._test, labelled=True)
        except UsageError as error:
            return f"{self.name}: {error}"
        return None

    def describe(self) -> dict[str, Any]:
        return self._description

    @cached_property
    def _description(self) -> dict[str, Any]:
        """The choice of data shows in the rows, so other tasks may join a folder later."""
        data = {"demonstrations": self._task.demonstrations, "test": self._test}
        return {
            "trainer": self.recipe.trainer,
            "settings": settings.defaults(_CLASSES) | self._given,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in build_plugins(self.recipe)},
            "model": fingerprint(self._given["model_name_or_path"]),
            "data": {
                name: digest(Dataset.from_list(list(map(asdict, rows)))) if rows else "none"
                for name, rows in data.items()
            },
            "launch": {"processes": self.args.world_size, "backend": launch.backend_name(self.args)},
        }

    def build(self) -> ContextTuningTrainer:
        args = settings.fill(ContextTuningConfig, self._given)  # ZeRO-3 loads a model by the newest arguments
        launch.prepare_cpu_zero3(args)
        callbacks = [entry.callback for entry in build_plugins(self.recipe)]
        rows = self._task.demonstrations
        trainer = ContextTuningTrainer(self._load(), args, rows, processing_class=self._tokenizer, callbacks=callbacks)
        launch.check_backend(trainer)
        if not trainer._frozen.has_adapter:  # a loaded model does not know its revision
            trainer.model.active_peft_config.revision = self._given.get("model_revision")
        return trainer

    def save(self, trainer: ContextTuningTrainer) -> None:
        trainer.save_model()
        if not self._test:
            return
        outputs = {way: trainer.predict(self._test, baseline=way) for way in get_args(BaselineName)}
        outputs["tuned"] = trainer.predict(self._test)
        if ranks.index() > 0:
            return
        head = {"format_version": FORMAT_VERSION, "task": self._task.task, "split": self._task.split}
        shown = [{"row": each.number, "cut": each.is_cut} for each in trainer._task.demonstrations]
        rows = [
            {"row": row.number, "cut": example.is_cut, "input": row.input, "output": row.output}
            | {way: output.predictions[place] for way, output in outputs.items()}
            for place, (row, example) in enumerate(zip(*trainer._task.queries("test_dataset", self._test), strict=True))
        ]
        checkpoint.write_json(self.output_dir / PREDICTIONS, head | {"demonstrations": shown, "rows": rows})
        scores = {way: {k.removeprefix("test_"): v for k, v in each.metrics.items()} for way, each in outputs.items()}
        metric = "macro_f1" if "macro_f1" in scores["tuned"] else "accuracy"
        checkpoint.write_json(self.output_dir / SCORES, head | {"num_rows": len(rows), "metric": metric, **scores})


def _read_scores(path: Path) -> dict[str, Any]:
    with explained(f"Cannot read {path}; delete its folder to run that task again", OSError, ValueError, KeyError):
        if (scores := json.loads(path.read_bytes()))["format_version"] <= FORMAT_VERSION:
            return scores
    raise UsageError(f"{path} has format version {scores['format_version']}. Upgrade hfplugins to read it.")


def _show(results: list[dict[str, Any]]) -> None:
    table, by_task = Table("Task", "Split", "Rows", "Metric", *_WAYS.values()), defaultdict(list)
    for each in results:
        by_task[each["task"]].append(scores := [100 * each[way][each["metric"]] for way in _WAYS])
        cells = (each[key] for key in ("task", "split", "num_rows", "metric"))
        table.add_row(*(Text(str(cell)) for cell in cells), *(f"{score:.1f}" for score in scores))
    if len(results) > 1:
        means = [list(map(fmean, zip(*own, strict=True))) for own in by_task.values()]
        table.add_row("Mean of tasks", "", "", "", *(f"{fmean(column):.1f}" for column in zip(*means, strict=True)))
    if results:
        Console().print(table)
