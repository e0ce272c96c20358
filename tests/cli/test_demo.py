import re

from rich.console import Console

from hfplugins.cli import demo, demo_data
from hfplugins.cli.demo_training import Answers
from hfplugins.cli.main import main

from .. import tiny

DATA = demo_data.generate()


def test_no_held_out_question_is_trained_on():
    trained = {row["prompt"] for row in DATA.alignment + DATA.finetuning}
    assert trained.isdisjoint(row["prompt"] for row in DATA.held_out_prices + DATA.held_out_tickets)


def test_one_fine_tuning_row_in_ten_breaks_the_rule():
    assert sum("$" in row["completion"] for row in DATA.finetuning) * 10 == len(DATA.finetuning)


def test_the_table_scores_the_answers():
    prices = [demo_data.RULE] * 6 + ["It costs $5."] * 18
    console = Console(record=True, width=100)
    console.print(demo._scores({"Mine": Answers(prices, ["repairs"] * len(DATA.held_out_tickets))}, DATA))
    assert re.search(r"Mine\W+25%\W+33%", console.export_text())


def test_the_demo_trains_three_times_and_leaves_no_files(tmp_path, monkeypatch, capsys, caplog):
    model = tiny.save_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--model", str(model)]) == 0
    output = capsys.readouterr().out
    assert re.findall(r"│ ([\w -]+?) +│ \d+% +│ \d+%", output) == [
        "Taught the rule",
        "Fine-tuned",
        "Fine-tuned with Lisa",
    ]
    assert "Fine-tuned with Lisa: step 40 of 50" in output
    assert "18 of 50 steps train on alignment data" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_model_that_cannot_be_loaded_is_named(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"Cannot load the model `{tmp_path}`" in capsys.readouterr().err
