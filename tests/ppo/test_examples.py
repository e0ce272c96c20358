import json
import runpy
import sys

import pytest
import torch

from benchmarks.ppo.migration import SCRIPT, old_script
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")


def test_the_migrated_script_runs_and_rewards_the_positive_label(tmp_path, monkeypatch):
    classifier = tiny.model("bert", id2label={0: "NEGATIVE", 1: "POSITIVE"})
    classifier.classifier.weight.data.zero_()
    classifier.classifier.bias.data = torch.tensor([-1.0, 2.0])  # so the positive label is sorted first
    classifier.save_pretrained(tmp_path / "classifier")
    tiny.tokenizer().save_pretrained(tmp_path / "classifier")
    (tmp_path / "data.jsonl").write_text('{"text": "a film about a patient heron"}\n' * 32)
    flags = [
        "--data",
        "data.jsonl",
        "--model",
        "model",
        "--classifier",
        "classifier",
        "--steps",
        "2",
        "--output",
        "out",
    ]
    tiny.save_model(tmp_path / "model", "gpt2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags])
    runpy.run_path(str(SCRIPT))
    first, second = json.loads((tmp_path / "out/curve.json").read_text())
    assert first == {"reward": 2, "kl": 0}
    assert second["kl"] != 0


def test_undoing_the_listed_changes_gives_a_script_for_the_old_library():
    script = old_script()
    assert "hfplugins" not in script
    assert "return_all_scores" in script


def test_the_timeline_example_moves_code_frequencies_toward_the_real_ones(tmp_path, monkeypatch):
    def event(day):
        rare = {"code": f"rare{day}"}
        return {"time": f"2020-01-{day:02}", **({"code": "weight", "value": 60.0 + day} if day % 5 else rare)}

    patient = {"sex": "F", "birth_date": "1980-01-01", "events": [event(day) for day in range(1, 30)]}
    (tmp_path / "patients.jsonl").write_text(json.dumps(patient))
    flags = ["--data", tmp_path, "--output", tmp_path, "--pretraining-steps", 1, "--steps", 8, "--timelines", 128]
    monkeypatch.setattr(sys, "argv", ["ehr", *map(str, flags)])
    runpy.run_module("examples.ehr", run_name="__main__")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["after"]["kl"] < 0.8 * figures["before"]["kl"]
