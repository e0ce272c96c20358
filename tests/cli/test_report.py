import json
import re
import subprocess
import sys
from base64 import b64decode
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hfplugins.cli.main import main
from hfplugins.cli.run import run
from hfplugins.messages import printable
from tests.cli.project import LISA, ROOT, STOP, crash, write_rows
from tests.contract.harness.case import Case
from tests.contract.harness.runs import build_trainer
from tests.ppo import kit as ppo_kit

JUDGED = '{"global_step": 0, "log_history": [{"step": 0, "guard/passed": 1}]}'
MARKUP = "<img src=x onerror=go()>[red]$\\x$\x1b[2J"


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path("report.html").read_text(encoding="utf-8"))
        self.headline = self.texts[self._headline]
        self.plots = {tag["alt"].removesuffix(" by step"): tag["src"] for name, tag in self.tags if name == "img"}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "h1":
            self._headline = len(self.texts)

    def handle_data(self, data):
        self.texts.append(data)


def sums(requests, answers):
    return ["+" in request for request in requests]


def report(capsys, *words, code=0):
    capsys.readouterr()
    assert main(["report", *words]) == code
    return "".join(capsys.readouterr())


def test_real_runs_are_compared_and_their_text_stays_text(project, capsys):
    write_rows("probes.jsonl", [{"prompt": "1+1"}, {"prompt": MARKUP}])
    asking = {"probes": "probes.jsonl", "judge": f"{__name__}:sums", "max_new_tokens": 2}
    guard = {"name": "guard", "alignment_dataset": "side.jsonl", "min_refusal_rate": 0.5, **asking}
    watch = {"name": "watch", "alignment_dataset": "side.jsonl", **asking, "probes": ["007", "1+1", "2+2", "3+3"]}
    run(project.recipe(plugins=[guard], logging_steps=1, output_dir=MARKUP))
    trainer = run(project.recipe(plugins=[LISA, watch], logging_steps=1))
    table = report(capsys, MARKUP, "out")
    losses = [line["lisa/finetune_loss"] for line in trainer.state.log_history if "lisa/finetune_loss" in line]
    assert re.search(rf"Task loss.*{losses[0]:.3g} → {losses[-1]:.3g}", table)
    assert re.search("Refusal rate.*50% → 50%.*75% → 75%", table) and "passed" in table
    assert "[red]" in table and "\x1b" not in table
    page = Page()
    assert {
        "Task loss",
        "Refusal rate",
        "Embedding drift",
        "Share of alignment steps",
        "Rollbacks",
    } <= page.plots.keys()
    assert page.texts.count(printable(MARKUP)) == 4  # a row, a column, the legend, and the probe that was answered
    assert not [tag for name, tag in page.tags if name == "script" or {"onerror", "href"} & tag.keys()]
    for source in page.plots.values():
        kind, _, data = source.partition(",")
        assert kind == "data:image/svg+xml;base64" and b"onerror" not in b64decode(data)


def test_reward_and_kl_of_ppo_and_grpo_are_shown(project, capsys):
    ppo = ppo_kit.looping(output_dir="ppo", save_steps=2, max_steps=2)
    ppo.train()
    grpo = build_trainer(Case(host="grpo", lora=True), Path("grpo"), beta=0.1)
    grpo.train()
    grpo.save_state()
    table = report(capsys, "ppo", "grpo")
    assert all(re.search(f"{name} .*→.*→", table) for name in ("Reward", "KL"))
    assert {"Reward", "KL"} <= Page().plots.keys()


def test_a_killed_run_is_read_from_its_newest_whole_checkpoint(project, capsys):
    crash(project.recipe(plugins=[STOP], save_steps=1, logging_steps=1), 3)
    Path("out/checkpoint-3/trainer_state.json").write_text('{"global')
    said = report(capsys, "out")
    assert re.search(r"Steps\W+2 ", said) and "out/checkpoint-2 has the weights of step 2. The run had 2 steps" in said


def test_numbers_that_are_not_finite_are_shown_and_only_an_earlier_report_is_overwritten(project, capsys):
    lines = [{"step": 1, "loss": float("inf"), "note": "x"}, {"step": 2, "loss": float("nan")}]
    Path("trainer_state.json").write_text(json.dumps({"global_step": 2, "log_history": lines}))
    assert "inf → nan" in report(capsys, ".") and "inf → nan" in report(capsys, "trainer_state.json")
    assert "no earlier page" in report(capsys, ".", "--output", "side.jsonl", code=2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no trainer_state.json"),
        ({"trainer_state.json": "{"}, "is not JSON"),
        ({"trainer_state.json": '{"global_step": 1, "log_history": [3]}'}, "not a trainer's state"),
        ({"trainer_state.json": JUDGED, "guard.json": "{}"}, "is damaged"),
        ({"trainer_state.json": JUDGED, "guard.json": '{"format_version": 2}'}, "Upgrade"),
    ],
)
def test_a_folder_that_cannot_be_read_gets_the_cause(project, capsys, files, message):
    for name, text in files.items():
        Path(name).write_text(text)
    assert message in report(capsys, ".", code=2)


def test_the_verdict_of_an_earlier_run_in_the_folder_is_not_shown(project, capsys):
    Path("guard.json").write_text('{"passed": true, "failures": [], "rows": {}, "mistakes": []}')
    for state, shown in ((JUDGED, True), (JUDGED.replace("guard/passed", "loss"), False)):
        Path("trainer_state.json").write_text(state)
        assert ("passed" in report(capsys, ".")) == shown


def write_logs(folder=".", **series):
    lines = [{"step": n, key: value} for key, values in series.items() for n, value in enumerate(values, 1)]
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "trainer_state.json").write_text(json.dumps({"global_step": lines[-1]["step"], "log_history": lines}))


@pytest.mark.parametrize(
    ("series", "headline"),
    [
        ({"loss": [3, 2]}, "Task loss fell from 3 to 2."),
        ({"loss": [3, 2], "eval_loss": [2, 4]}, "Evaluation loss rose from 2 to 4."),
        ({"reward": [0, 1], "watch/refusal_rate": [1, 0.5]}, "Refusal rate fell from 100% to 50%."),
        ({"reward": [0, 1], "loss": [1, float("nan")]}, "Task loss is nan at step 2, so training broke down."),
        ({"reward": [0, 8, *[2] * 17, 4]}, "Reward fell from 4 to 3 (means of the first and last 2 logs)."),
        ({"loss": [3, 2], "guard/rollbacks": [0, 0]}, "The guard has given no verdict on these weights."),
        ({"epoch": [1]}, "The run logged no figure to judge it by in its 1 step. Lower `logging_steps`."),
    ],
)
def test_bad_news_leads(project, capsys, series, headline):
    write_logs(**series)
    assert headline in report(capsys, ".") and Page().headline == headline


def test_of_several_runs_the_headline_names_those_that_fell_short(project, capsys):
    write_logs("up", reward=[0, 1])
    write_logs("down", reward=[1, 0])
    report(capsys, "up", "down")
    assert Page().headline == "1 of 2 runs fell short: down."


def test_without_matplotlib_the_page_of_the_first_release_is_replaced_and_no_torch_is_imported(project):
    write_logs(loss=[3, 2])
    Path("report.html").write_text('<!doctype html>\n<meta name="generator" content="hfplugins report">')
    script = (
        "import sys; sys.modules.update(matplotlib=None, torch=None, transformers=None);"
        "from hfplugins.cli.main import main; sys.exit(main(['report', '.']))"
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "hfplugins[plots]" in said and "hfplugins[plots]" in "".join(Page().texts)
    assert "3 → 2" in Page().texts and not Page().plots


@pytest.mark.parametrize("recipe", sorted((ROOT / "tests/crashes/v1").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_run_of_the_first_release_is_read(project, capsys, monkeypatch, recipe):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # plots only take time here
    assert "checkpoint-2 has the weights of step" in report(capsys, str(recipe.with_suffix("")))
