import re

from rich.console import Console

from hfplugins.cli import demo, demo_data
from hfplugins.cli.demo_training import Answers
from hfplugins.cli.main import main

from .. import tiny


def test_no_held_out_ticket_is_trained_on():
    trained = {row["prompt"][0]["content"] for row in demo_data.training_rows()}
    assert trained.isdisjoint(each.request for each in demo_data.HELD_OUT_TICKETS)


def test_the_table_scores_the_answers():
    console = Console(record=True, width=100)
    console.print(demo._scores({"Mine": Answers(["It is paris."] * 16, ["repairs"] * 27)}))
    assert re.search(r"Mine\W+1 of 16\W+9 of 27", console.export_text())


def test_the_demo_trains_twice_and_leaves_no_files(tmp_path, monkeypatch, capsys, caplog):
    model = tiny.save_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--model", str(model)]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"│ ([\w -]+?) +│ \d+ of 16 +│ \d+ of 27", output) == ["As it comes", "Fine-tuned", "With Retain"]
    assert "With Retain: step 30 of 32" in output and "retain: each step replays 1 of 32" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_model_that_cannot_be_loaded_is_named(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"Cannot load the model `{tmp_path}`" in capsys.readouterr().err
