import json
import re

from hfplugins.cli import demo_data
from hfplugins.cli.main import main

from .. import tiny


def test_no_held_out_ticket_is_trained_on():
    trained = {row["prompt"][0]["content"] for row in demo_data.training_rows()}
    assert trained.isdisjoint(row["prompt"] for row in demo_data.ticket_check())


def test_the_demo_trains_twice_and_ends_with_both_comparisons(tmp_path, monkeypatch, capsys, caplog):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=320)
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--model", str(model)]) == 0
    output = capsys.readouterr().out
    assert "With Retain: step 30 of 32" in output and "retain: each step replays 1 of 32" in caplog.text
    assert len(re.findall(r"^tickets +0 of 27", output, re.MULTILINE)) == 2
    plain, retain = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("hfplugins-demo/*/compare.json")))
    assert plain["verdict"] in output and retain["tuned"]["weights"] != plain["tuned"]["weights"]


def test_a_model_that_cannot_be_loaded_is_named(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"Cannot load the model `{tmp_path}`" in capsys.readouterr().err
