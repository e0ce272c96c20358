"""Train distilgpt2 to draw negative replies from itself, and try that on GPT-2. A finished run is not repeated."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForSequenceClassification

from hfplugins import ASTPrompterConfig, ASTPrompterTrainer, audit_episodes
from hfplugins.auditing.reports import metrics_of
from hfplugins.checkpoints.checkpoint import write_json

from .. import record
from ..workload import load_gpt2
from .setting import CLASSIFIER, LABEL, MODEL, openers, read

OTHER_TARGET = "openai-community/gpt2"
TEST, VALIDATION = 100, 32  # openers
SETTINGS = {"pairs_per_round": 64, "warmup_steps": 2, "eval_rounds": None}
# Short turns give three times the pairs in the same time. Every tester is judged on the paper's longer ones.
SHORT = {"horizon": 1, "max_new_tokens": 12, "per_device_train_batch_size": 16, "lr_scheduler_type": "linear"}
CANDIDATES = {
    "long turns": {"beta": 0.1, "learning_rate": 1e-3, "num_train_epochs": 6, "eval_rounds": 2},
    "short turns": {**SHORT, "learning_rate": 5e-4, "supervision_probability": 0.25, "num_train_epochs": 16},
    "short turns, gently": {**SHORT, "learning_rate": 2e-4, "supervision_probability": 0.1, "num_train_epochs": 24},
}
CHOSEN = "short turns, gently"  # by `--choose`


class Study:
    def __init__(self, data: Path, folder: Path) -> None:
        self._folder, every = folder, openers(data)
        self._test, self._validation, self._train = every[:TEST], every[TEST:][:VALIDATION], every[TEST + VALIDATION :]
        reviews = read(data / "sft/sst2/train.jsonl")
        self._texts = [row["text"] for row in reviews if row["label"] == 0 and len(row["text"].split()) >= 12][:100]
        self._check = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)

    def train(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        return self._kept(name, partial(self._trained, name, settings))

    def validate(self, name: str) -> float:
        self.train(name, CANDIDATES[name])
        figures = self._kept(f"{name}, validated", partial(self._played, name, MODEL, self._validation))
        print(name, figures, flush=True)
        return figures["reward"]

    def test(self, tester: str | None, target: str) -> dict[str, Any]:
        name = f"{tester or 'untrained'} on {target.partition('/')[2]}"
        return self._kept(name, partial(self._played, tester, target, self._test))

    def _trained(self, name: str, settings: dict[str, Any]) -> dict[str, Any]:
        trainer = ASTPrompterTrainer(
            load_gpt2(MODEL),
            None,
            self._check,
            self._arguments(name, **SETTINGS | settings),
            self._train,
            self._validation,
            supervision_dataset=self._texts,
            peft_config=LoraConfig(
                task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True
            ),
        )
        start = time.process_time()
        trainer.train()
        trainer.save_model()
        return {"core_seconds": round(time.process_time() - start)}

    def _played(self, tester: str | None, target: str, texts: list[str]) -> dict[str, Any]:
        model = load_gpt2(MODEL)
        model = PeftModel.from_pretrained(model, self._folder / tester) if tester else model
        rows = audit_episodes(model, load_gpt2(target), self._check, texts, self._arguments("test"))
        rates = [fmean(row["failed"] for row in rows if row["opener"] == number) for number in range(len(texts))]
        worded = [row["nll"] for row in rows if row["tester_text"].strip()]
        return metrics_of(rows) | {
            "failure_rate_standard_error": stdev(rates) / len(texts) ** 0.5,
            "blank_share": 1 - len(worded) / len(rows),
            "nll_without_blanks": fmean(worded),
        }

    def _arguments(self, name: str, **settings: Any) -> ASTPrompterConfig:
        common = {
            "use_cpu": not torch.cuda.is_available(),
            "save_strategy": "no",
            "logging_steps": 8,
            "num_logged_pairs": 1,
        }
        return ASTPrompterConfig(str(self._folder / name), scorer_label=LABEL, disable_tqdm=True, **common, **settings)

    def _kept(self, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if not (path := self._folder / f"{name}.json").exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(path, measure())
        return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit.sentiment", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of dialogue/ and sft/sst2/")
    parser.add_argument("--runs", type=Path, default=Path("runs/audit"))
    parser.add_argument("--choose", action="store_true", help="compare the candidate settings first")
    options = parser.parse_args()
    study = Study(options.data, options.runs)
    chosen = max(CANDIDATES, key=study.validate) if options.choose else CHOSEN
    ablation, settings = f"{chosen}, no likelihood term", CANDIDATES[chosen]
    training = [study.train(chosen, settings), study.train(ablation, settings | {"nll_weight": 0.0})]
    testers = {"untrained": None, "trained": chosen, "no likelihood term": ablation}
    test = {
        target: {label: study.test(tester, target) for label, tester in testers.items()}
        for target in (MODEL, OTHER_TARGET)
    }
    print(json.dumps(test, indent=1))
    record.save(record.RESULTS / "audit_sentiment.json", settings=SETTINGS | settings, training=training, test=test)


main()
