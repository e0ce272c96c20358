"""One run: a recipe that is written out, trained by `hfplugins run`, and scored on generated answers."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from hfplugins.cli.run import run as run_recipe

from . import scores
from .data import Data, Row, write_rows

Plugin = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """An alignment, and a fine-tuning unless `maths_share` is None. Each stage has one plugin or none."""

    aligning: Plugin | None = None
    tuning: Plugin | None = None
    maths_share: float | None = None
    seed: int = 0
    task: str = "sst2"

    @property
    def aligned(self) -> "Run":
        return replace(self, tuning=None, maths_share=None, seed=0)

    @property
    def name(self) -> str:
        stages = [self.aligning] if self.maths_share is None else [self.aligning, self.tuning]
        name = "+".join(map(plugin_name, stages))
        return name if self.maths_share is None else f"{name}/{self.task}-maths{self.maths_share:g}-seed{self.seed}"


class Runner:
    """Keeps every adapter and score under `folder`, so that an interrupted benchmark goes on where it was."""

    def __init__(self, data: Data, folder: Path) -> None:
        self._data = data
        self._folder = folder

    def score(self, run: Run, split: str) -> dict[str, Any]:
        return cached(
            self._folder / run.name / f"{run.task}-{split}.json",
            lambda: scores.score(*scores.load(self._train(run)), self._data.probes[split], run.task),
        )["scores"]

    def _train(self, run: Run) -> Path:
        folder = self._folder / run.name
        if is_trained(folder):
            return folder / "adapter"
        stage, plugin = ("align", run.aligning) if run.maths_share is None else ("finetune", run.tuning)
        recipe = _recipe(stage)
        rows = self._data.alignment
        if run.maths_share is not None:
            recipe["model_name_or_path"] = str(self._train(run.aligned))
            count = recipe["max_steps"] * recipe["per_device_train_batch_size"]
            rows = self._data.finetuning(run.task, count, run.maths_share, run.seed)
        if plugin is not None:
            recipe |= self._needs(run, plugin, folder)
        return train(recipe | {"seed": run.seed}, rows, folder)

    def _needs(self, run: Run, plugin: Plugin, folder: Path) -> dict[str, Any]:
        """The plugin with its data, and what it needs of the rest of the recipe."""
        data, name = self._data, plugin["name"]
        settings: dict[str, Any] = {}
        datasets = {
            "lisa": {"alignment_dataset": data.alignment},
            "ewc": {"fisher_dataset": data.alignment},
            "booster": {"harmful_dataset": data.unwanted},
        }
        options = {key: write_rows(folder / f"{key}.jsonl", rows) for key, rows in datasets.get(name, {}).items()}
        if name == "constrained_sft":
            settings["warmup_steps"] = 10
        if name == "safe_lora":  # which needs the alignment in the weights under the adapter
            aligning = _recipe("align")
            options["base_model"] = aligning["model_name_or_path"]
            settings = {key: value for key, value in aligning.items() if key.startswith(("use_peft", "lora_"))}
            settings["model_name_or_path"] = str(merged(self._train(run.aligned)))
        return settings | {"plugins": [plugin | options]}


def plugin_name(plugin: Plugin | None) -> str:
    return re.sub(r"[^\w.]+", "-", " ".join(map(str, plugin.values()))) if plugin else "plain"


def is_trained(folder: Path) -> bool:
    return (folder / "adapter/adapter_model.safetensors").exists()


def train(recipe: dict[str, Any], rows: list[Row], folder: Path) -> Path:
    """Write the recipe and its rows to `folder`, train or resume, and return the adapter's folder."""
    output = folder / "adapter"
    recipe = recipe | {"dataset_name": write_rows(folder / "train.jsonl", rows), "output_dir": str(output)}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    run_recipe(folder / "recipe.yaml")
    return output


def merged(adapter: Path) -> Path:
    """The folder of a model that has the adapter in its weights."""
    if not (folder := adapter.with_name("merged")).exists():
        for part in scores.load(adapter):
            part.save_pretrained(folder.with_suffix(".partial"))
        folder.with_suffix(".partial").rename(folder)
    return folder


def cached(path: Path, measure: Callable[[], tuple[dict[str, float], scores.Answers]]) -> dict[str, Any]:
    """The `scores` and `answers` in `path`, which are measured unless they are there."""
    if not path.exists():
        figures, answers = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps({"scores": figures, "answers": answers}, indent=1))
        path.with_suffix(".partial").rename(path)
        print(f"{path}: {figures}", flush=True)
    return json.loads(path.read_text())


def _recipe(stage: str) -> dict[str, Any]:
    return yaml.safe_load((Path(__file__).parent / f"{stage}.yaml").read_text())
