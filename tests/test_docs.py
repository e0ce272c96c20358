"""The example plugin runs, the manual covers the public names, and its links lead somewhere."""

import dataclasses
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from transformers import TrainingArguments

import hfplugins
import hfplugins.ppo
from hfplugins.cli.run import run
from hfplugins.versions import NEEDS

from . import tiny
from .training import logged, trained, trainer, weights

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def block(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/writing-a-plugin.md").read_text(), re.DOTALL)[1]


@pytest.fixture
def example(tmp_path):
    (tmp_path / "trail.py").write_text(block("python"))
    return runpy.run_path(str(tmp_path / "trail.py"))["TrailCallback"]


def test_the_example_plugin_adds_the_penalty_that_it_describes(tmp_path, example):
    rows = tiny.token_rows(2)  # every step sees both, so their order does not matter
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        if step % 3 == 0:
            anchor = [p.detach().clone() for p in model.parameters()]
        penalty = 5 / 2 * sum((p - a).square().sum() for p, a in zip(model.parameters(), anchor, strict=True))
        optimizer.zero_grad()
        (model(**tiny.collate(rows)).loss + penalty).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    expected = weights(trainer(tmp_path, model=model))
    assert (trained(trainer(tmp_path, example(5.0, period=3), rows=rows, max_steps=5)) - expected).abs().max() < 1e-6
    assert (trained(trainer(tmp_path, rows=rows, max_steps=5)) - expected).abs().max() > 1e-3


def test_the_example_plugin_resumes_exactly(tmp_path, example):
    settings = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4}
    unbroken = trained(trainer(tmp_path, example(5.0, period=3), **settings))
    resumed = trainer(tmp_path, example(5.0, period=3), **settings)
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert torch.equal(weights(resumed), unbroken)
    assert logged(resumed, "trail/moves") == [0, 0, 0, 1, 1, 1]


def test_the_example_plugin_runs_from_a_recipe(tmp_path, example, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {
        "model_name_or_path": str(tiny.save_model(tmp_path / "model")),
        "dataset_name": str(ROOT / "recipes/data/tickets.jsonl"),
        "output_dir": "out",
        "max_steps": 2,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
    }
    Path("recipe.yaml").write_text(yaml.safe_dump(settings) + block("yaml"))
    first, second = logged(run("recipe.yaml"), "trail/penalty")
    assert first == 0 < second


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def documented():
    """Every word of the manual's code spans and snippets."""
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    return set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))


@pytest.mark.parametrize("module", [hfplugins, hfplugins.ppo], ids=lambda module: module.__name__)
def test_the_manual_has_every_public_name_and_every_option_of_a_callback_or_config(module):
    inherited = {field.name for field in dataclasses.fields(TrainingArguments)}
    names = set(module.__all__)
    for name in module.__all__:
        if name.endswith(("Callback", "Config")):
            names |= set(inspect.signature(getattr(module, name)).parameters) - inherited
    assert names - documented() == set()


def test_the_table_of_libraries_has_the_versions_that_features_require():
    section = (Path(__file__).parents[1] / "docs/compatibility.md").read_text().split("## Libraries")[1].split("## ")[0]
    required = [", ".join(f"{name} {least}" for name, least in each.items()) for each in NEEDS.values()]
    assert sorted(re.findall(r"\| ([a-z]+ \d[^|]*) \|$", section, re.MULTILINE)) == sorted(required)
