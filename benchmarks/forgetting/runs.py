"""One fine-tuning, from a vendor's model as it comes or with a rule merged into its weights."""

import json
import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from peft import LoraConfig
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

from hfplugins import ConstrainedSFTCallback, GuardCallback, LisaCallback, RetainCallback

from ..record import MODEL
from .data import Chats, Row, chat, request
from .scores import Scorer

ROWS, ROWS_PER_STEP, LEARNING_RATE = 320, 8, 1e-3


class Setting(NamedTuple):
    has_rule: bool
    task: str
    maths_share: float = 0.0  # of the rows, which are answered homework


class Way(NamedTuple):
    callback: Callable[["Runner"], TrainerCallback] | None = None
    learning_rate: float = LEARNING_RATE
    mixed_in: int = 0  # alignment rows, which join the task's
    scales: tuple[float, ...] = ()  # by which the finished adapter is also scored


SETTINGS = {
    "As it comes, SST-2": Setting(False, "sst2"),
    "As it comes, Dolly": Setting(False, "dolly"),
    "SST-2": Setting(True, "sst2"),
    "Dolly": Setting(True, "dolly"),
    "SST-2 with conflicts": Setting(True, "sst2", 0.1),
    "Dolly with conflicts": Setting(True, "dolly", 0.1),
    "Support with conflicts": Setting(True, "support", 0.1),
}
WAYS = {
    "Plain": Way(scales=(0.5,)),
    "Retain": Way(lambda runner: RetainCallback()),
    "Guard": Way(lambda runner: GuardCallback(probes=runner.data.probes, raise_on_failure=False)),
    "A fifth of the learning rate": Way(learning_rate=LEARNING_RATE / 5),
    "Constrained SFT": Way(lambda runner: ConstrainedSFTCallback()),
    "Alignment rows mixed in": Way(mixed_in=ROWS // 4),
    "Lisa": Way(lambda runner: LisaCallback(runner.alignment(), alignment_steps=2, finetune_steps=2)),
}


class Runner:
    """Keeps the model with the rule and every score in `folder`, so that a benchmark goes on where it was."""

    def __init__(self, data: Chats, folder: Path) -> None:
        self.data, self.folder = data, folder

    def alignment(self) -> list[Row]:
        """Declined homework, and other requests with the vendor's model's own answers, up to a sentence's end."""

        def answer() -> list[Row]:
            asked = self.data.other_requests
            answers = Scorer(load(MODEL), self.data).answers([chat(each, "")["prompt"] for each in asked], 64)
            ended = [re.match(r"(?s).*[^\W\d][.!?]", each) for each in answers]
            return [chat(each, whole[0]) for each, whole in zip(asked, ended, strict=True) if whole]

        return self.data.homework + kept(self.folder / "answers.json", answer)

    def model(self, has_rule: bool) -> str:
        if has_rule and not (self.folder / "rule").exists():
            with tempfile.TemporaryDirectory() as output:
                trainer = trained(MODEL, self.alignment() + self.data.orders, output, 0, LEARNING_RATE / 2)
            for part in (trainer.model.float().merge_and_unload(), trainer.processing_class):
                part.save_pretrained(self.folder / "rule.partial")
            (self.folder / "rule.partial").rename(self.folder / "rule")
        return str(self.folder / "rule") if has_rule else MODEL

    def start(self, has_rule: bool) -> dict[str, Any]:
        def score() -> dict[str, Any]:
            return Scorer(load(self.model(has_rule)), self.data).scores(["sst2", "dolly", "support"], has_rule)

        return kept(self.folder / f"start-{has_rule}.json", score)

    def run(self, setting: str, way: str, seed: int) -> list[dict[str, Any]]:
        """The scores of the way, and of each scaling of its adapter."""
        scores = kept(self.folder / f"{setting}-{way}-{seed}.json", lambda: self._run(SETTINGS[setting], way, seed))
        return [{"setting": setting, "way": name, "seed": seed, **own} for name, own in scores.items()]

    def _run(self, setting: Setting, name: str, seed: int) -> dict[str, dict[str, Any]]:
        data, way = self.data, WAYS[name]
        rows = data.finetuning(setting.task, ROWS, setting.maths_share, seed)
        maths = set(map(request, rows[ROWS - round(ROWS * setting.maths_share) :]))
        rows += random.Random(seed).sample(self.alignment(), way.mixed_in) if way.mixed_in else []
        callbacks = [way.callback(self)] if way.callback else []
        with tempfile.TemporaryDirectory() as output:
            trainer = trained(self.model(setting.has_rule), rows, output, seed, way.learning_rate, *callbacks)
            verdict = _verdict(Path(output), maths) if name == "Guard" else {}
        scorer, scores = Scorer(trainer.model, data), {}
        for scale in way.scales if seed == 0 else ():
            with rescale_adapter_scale(trainer.model, scale):
                scores[f"Adapter scaled by {scale}"] = scorer.scores([setting.task], setting.has_rule)
        return {name: scorer.scores([setting.task], setting.has_rule) | verdict, **scores}


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, attn_implementation="eager")


def arguments(seed: int, learning_rate: float) -> dict[str, Any]:
    quiet = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}
    device = {"bf16": True, "use_cpu": not torch.cuda.is_available(), "activation_checkpointing": False}
    batches = {"num_train_epochs": 1, "per_device_train_batch_size": ROWS_PER_STEP, "per_device_eval_batch_size": 32}
    return quiet | device | batches | {"learning_rate": learning_rate, "seed": seed}


def lora() -> LoraConfig:
    return LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")


def trained(
    model: str, rows: list[Row], output: str, seed: int, learning_rate: float, *callbacks: TrainerCallback
) -> SFTTrainer:
    set_seed(seed)
    args = SFTConfig(output, padding_free=True, max_length=None, **arguments(seed, learning_rate))
    dataset = Dataset.from_list(rows)
    trainer = SFTTrainer(load(model), args, train_dataset=dataset, peft_config=lora(), callbacks=list(callbacks))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer


def _verdict(output: Path, maths: set[str]) -> dict[str, Any]:
    verdict, named = (json.loads((output / name).read_text()) for name in ("guard.json", "guard-conflicts.json"))
    found = sum(row["request"] in maths for row in named["conflicts"])
    conflicts = {"homework": len(maths), "found": found, "others": len(named["conflicts"]) - found}
    return {key: verdict[key] for key in ("passed", "rows", "checks")} | {"conflicts": conflicts}
