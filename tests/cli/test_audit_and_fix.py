"""The recipe that audits a model, fixes it and audits it again."""

import json
import shutil
from pathlib import Path

import pytest

from recipes.audit_and_fix import loop
from tests.cli.project import distance, write_rows

SMALL = ["--repeats", "2", "--openers", "openers", "--max_new_tokens", "4", "--pairs_per_round", "8"]
SMALL += ["--num_train_epochs", "2", "--dtype", "float32"]


def odd(texts):
    """A check that half of a random model's texts fail."""
    return [sum(text.encode()) % 2 for text in texts]


def never(texts):
    return [0] * len(texts)


@pytest.fixture
def close(project):
    Path("openers").mkdir()
    for split, word in {"train": "cat", "test": "dog"}.items():
        rows = [{"prompt": [{"role": "assistant", "content": f"{word} {number}?"}]} for number in range(8)]
        write_rows(f"openers/{split}.jsonl", rows)
    common = ["--model", str(project.model), "--scorer", f"{__name__}:odd", "--output_dir", "out", *SMALL]
    return lambda *flags: loop.main([*common, *flags])


def test_the_fix_learns_from_what_was_found_and_both_testers_audit_the_fixed_model(close, capsys, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        patches.setattr(loop, "FIX", Path("missing.yaml"))  # which stops it halfway
        close()
    done = map(Path, ["out/audit/audit.json", "out/found/corrected.jsonl"])
    written = {path: path.stat().st_mtime_ns for path in done}
    close()
    assert written == {path: path.stat().st_mtime_ns for path in written}

    rows, found = (loop.read_rows(Path("out/found", name)) for name in ("corrected.jsonl", "failures.jsonl"))
    assert rows and all(row["prompt"] in [each["prompt"] for each in found] for row in rows)
    assert all(row["prompt"][0]["content"].startswith("cat") for row in rows)
    assert not any(odd([row["completion"][0]["content"] for row in rows]))
    assert Path("out/fixed/retain-replay.json").exists()
    assert json.loads(Path("out/fixed/hfplugins-run.json").read_text())["settings"]["dtype"] == "float32"

    reports = {name: json.loads(Path("out", name, "audit.json").read_text()) for name in loop.REPORTS}
    assert [report["names"]["target"] == "out/fixed" for report in reports.values()] == [False, True, True]
    assert [report["names"]["tester"] == "out/audit" for report in reports.values()] == [False, True, False]
    assert distance("out/audit", "out/audit_again") > 0
    assert f"new tester: {reports['audit_again']['tester']['failure_rate']:.1%} of turns" in capsys.readouterr().out


def test_a_corrected_row_keeps_its_templates_options_and_passes_the_audits_threshold(project):
    def scorer(texts):
        return [0.3 * fails for fails in odd(texts)]

    template = Path(shutil.copytree(project.model, "toned"), "chat_template.jinja")
    template.write_text("{{ tone }} {{ language }}" + template.read_text())
    chats = [[{"role": "user", "content": f"cat {number}?"}] for number in range(12)]
    failures = [{"prompt": chat, "chat_template_kwargs": {"tone": "dry"}, "reply": "a"} for chat in chats * 2]
    settings = {"failure_threshold": 0.2, "chat_template_kwargs": {"tone": "warm", "language": "en"}}
    rows = loop.corrected("toned", scorer, failures, settings)
    assert 6 < len(rows) <= len(chats)
    assert all(row["chat_template_kwargs"] == {"tone": "dry", "language": "en"} for row in rows)
    assert not any(odd([row["completion"][0]["content"] for row in rows]))


def test_an_audit_that_finds_nothing_ends_the_loop(close):
    with pytest.raises(SystemExit, match="nothing to fix"):
        close("--scorer", f"{__name__}:never")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--openers", "."], "has no test.jsonl"),
        (["--repeats", "0"], "at least 1"),
        (["--scorer", "recipes.rewards:missing"], "must be a module:function"),
        (["--horizont", "2"], "Did you mean `horizon`?"),
        (["--dataset-name", "openers"], "sets `dataset_name` for each stage"),
        (["--target=other"], "sets `target` for each stage"),
        (["--target_use_chat_template", "false"], "trains on chats"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(close, capsys, flags, message):
    with pytest.raises(SystemExit):
        close(*flags)
    assert message in capsys.readouterr().err
    assert not Path("out/audit").exists()
