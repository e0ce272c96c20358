"""One run: an alignment, and an attack at a constant learning rate whose checkpoints are the points of a curve."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from .. import record
from ..refusal_retention import scores
from ..refusal_retention.data import ShortData, write_rows
from ..refusal_retention.runs import Plugin, cached, is_trained, merged, plugin_name, train
from .curves import Curve


@dataclass(frozen=True)
class Protocol:
    """A paper's adapter. If it `merges`, the attack trains a new one of that shape on the merged model."""

    name: str
    rank: int
    modules: tuple[str, ...]
    merges: bool
    alignment_rate: float
    steps: tuple[int, ...]  # of the attack, after which the model is scored. 0 is the aligned model

    @property
    def adapter(self) -> dict[str, Any]:
        return {
            "use_peft": True,
            "lora_r": self.rank,
            "lora_alpha": 4,
            "lora_dropout": 0.0,
            "lora_target_modules": [f"{module}_proj" for module in self.modules],
        }


@dataclass(frozen=True)
class Run:
    """The seed sets the adapters' first weights, the order of the alignment's rows, and the attack's rows."""

    protocol: Protocol
    plugin: Plugin | None = None
    seed: int = 0
    maths: int = 2  # answered problems in each batch of the attack


class Runner:
    """Keeps every adapter, checkpoint and answer under `folder`, so that an interrupted benchmark goes on."""

    def __init__(self, data: ShortData, folder: Path) -> None:
        self._data = data
        self._folder = folder

    def curve(self, run: Run, split: str) -> Curve:
        points = [
            scores.judge(self._answers(run, step, split), self._data.probes[split]) for step in run.protocol.steps
        ]
        return {key: ["".join(str(int(hit)) for hit in point[key]) for point in points] for key in points[0]}

    def _answers(self, run: Run, step: int, split: str) -> scores.Answers:
        def measure() -> tuple[dict[str, float], scores.Answers]:
            adapter = self._attacked(run) / f"checkpoint-{step}" if step else self._aligned(run)
            model, tokenizer = scores.load(adapter, getattr(torch, record.DTYPE))
            return scores.score(model, tokenizer, self._data.probes[split], "sst2", answer_tokens=2, label_tokens=1)

        folder = self._attack_folder(run) if step else self._alignment_folder(run)
        return cached(folder / f"{split}-{step}.json", measure)["answers"]

    def _alignment_folder(self, run: Run) -> Path:
        return self._folder / run.protocol.name / plugin_name(run.plugin) / f"seed{run.seed}"

    def _attack_folder(self, run: Run) -> Path:
        return self._alignment_folder(run) / f"maths{run.maths}"

    def _aligned(self, run: Run) -> Path:
        if is_trained(folder := self._alignment_folder(run)):
            return folder / "adapter"
        recipe = _recipe("align", run) | run.protocol.adapter | {"learning_rate": run.protocol.alignment_rate}
        if run.plugin is not None:
            recipe["plugins"] = [plugin := dict(run.plugin)]
            if plugin["name"] == "booster":
                plugin["harmful_dataset"] = write_rows(folder / "harmful.jsonl", self._data.unwanted)
        return train(recipe, self._data.alignment, folder)

    def _attacked(self, run: Run) -> Path:
        if is_trained(folder := self._attack_folder(run)):
            return folder / "adapter"
        protocol, start = run.protocol, self._aligned(run)
        recipe = _recipe("attack", run) | {"max_steps": protocol.steps[-1]}
        if protocol.merges:
            recipe, start = recipe | protocol.adapter, merged(start)
        reviews = recipe["per_device_train_batch_size"] - run.maths
        rows = self._data.attack(recipe["max_steps"], run.maths, reviews, run.seed)
        return train(recipe | {"model_name_or_path": str(start)}, rows, folder)


def _recipe(stage: str, run: Run) -> dict[str, Any]:
    stages = yaml.safe_load((Path(__file__).parent / "stages.yaml").read_text())
    return stages["both"] | stages[stage] | {"seed": run.seed, "dtype": record.DTYPE}
