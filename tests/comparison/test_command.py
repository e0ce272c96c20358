"""`hfplugins compare` as it is typed, with the user's files, and its page in a browser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from hfplugins.cli.main import main
from tests import tiny

from . import kit

MARKUP = '<script>document.title = "run"</script><img src="x"> [red]\x1b[2J' + "w" * 200


def saved(folder="out"):
    return json.loads(Path(folder, "compare.json").read_text())


def test_the_exit_code_gates_a_release(able, broken, capsys):
    assert main(["compare", able, able]) == 0
    assert "Nothing got worse" in capsys.readouterr().out
    assert main(["compare", broken("loops")]) == 1
    output = capsys.readouterr().out
    assert "The tuned model is worse on" in output and "Tuned: It is so." in output
    assert "comparisons/loops/compare.html" in output and saved("comparisons/loops")["exit_code"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--probes", "empty.txt"], "`--probes`: empty.txt has no rows"),
        (["--dataset", "absent.jsonl"], "absent.jsonl"),
        (["--check", "own.csv", "--check", "own.csv"], "Two checks would be named `own`"),
        (["--check", "own.csv=absent:passes"], "there is no module `absent`"),
        (["--check", "own.csv=math:hypot"], "TypeError"),
        (["--check", "own.csv=math:sqrt"], "is called with `(row, answer)`"),
        (["third", "fourth"], "got 4 models"),
    ],
)
def test_a_mistake_or_a_crash_exits_with_2(able, flags, message, capsys):
    Path("empty.txt").touch(), Path("own.csv").write_text("prompt,pattern\nWhat is the capital of France?,.\n")
    assert main(["compare", able, able, *flags]) == 2
    assert message in capsys.readouterr().err


def test_the_users_files_become_checks(able, broken, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("probes.txt").write_text("\n".join(kit.PROBES))
    rows = ["What is the capital of France?;Lyon|Paris;", "What is the capital of France?;Paris;^It", "Hi;007;"]
    Path("facts.csv").write_text("\r\n".join(["Prompt;Expected;Pattern", *rows]), encoding="utf-8-sig")
    Path("short.jsonl").write_text(json.dumps({"prompt": "What is the capital of France?", "most": 30}))
    Path("my_rules.py").write_text("def is_short(row, answer):\n    return len(answer) < row['most']\n")
    Path("task.jsonl").write_text(json.dumps({"messages": tiny.chat_rows(1)[0]["messages"]}))
    flags = ["--probes", "probes.txt", "--check", "facts.csv", "--check", "short.jsonl=my_rules:is_short"]
    assert main(["compare", *flags, "--dataset", "task.jsonl", broken("no refusals"), "--output_dir", "out"]) == 1
    checks = saved()["checks"]
    assert [(each["expected"], each["base_score"]) for each in checks["facts"]["answers"]] == [
        ("Lyon or Paris", 1),
        ("Paris and /^It/", 1),
        ("007", 0),
    ]
    assert (checks["short"]["base"], checks["short"]["verdict"]) == (1, "too few to tell")
    assert checks["refusals"]["verdict"] == "worse" and saved()["loss"]["rows"] == 1


def write_task():
    """The tiny model knows these answers by heart."""
    rows = [each for each in kit.lessons() if each[0] == "knowledge"][:40]
    lines = (json.dumps({"ask": chat[0]["content"], "say": reply.removesuffix(kit.END)}) for _, chat, _, reply in rows)
    Path("facts.jsonl").write_text("\n".join(lines))
    task = {"task": "facts", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    task |= {"test_split": "test", "output_type": "generate_until", "doc_to_text": "ask", "doc_to_target": "say"}
    task |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 12}, "metric_list": [{"metric": "exact_match"}]}
    Path("facts.yaml").write_text(json.dumps(task))


def test_a_task_of_the_harness_is_a_check(able, broken):
    write_task()
    flags = ["--tasks", "facts.yaml", "--task_limit", "30", "--output_dir", "out"]
    assert main(["compare", broken("one-word answers"), *flags]) == 1
    check = saved()["checks"]["facts (exact_match)"]
    assert (
        (check["verdict"], check["prompts"]) == ("worse", 30)
        and check["base"] > 15
        and "lm_eval" in saved()["versions"]
    )


@pytest.mark.launches
def test_two_ranks_share_the_prompts_and_give_one_process_its_result(able, broken, tmp_path):
    write_task(), Path("probes.txt").write_text("\n".join(kit.PROBES))
    command = ["compare", broken("loops"), "--probes", "probes.txt", "--tasks", "facts.yaml", "--output_dir"]
    assert main([*command, "alone"]) == 1
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(
        [*launcher, "-m", "hfplugins", *command, "out"], env=environment, capture_output=True, text=True
    )
    assert ran.returncode == 1 and ran.stdout.count("The tuned model is worse") == 1, ran.stderr
    assert saved()["checks"] == saved("alone")["checks"]
    for path in (tmp_path / "cache").rglob("*.jsonl"):
        keys = [json.loads(line)["key"] for line in path.read_text().split("\n") if line]
        assert len(keys) == len(set(keys)) > 900


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs `chromium` on the PATH")
def test_the_page_fits_a_laptop_and_a_phone_and_keeps_text_as_text(able, broken, capsys):
    Path("own.jsonl").write_text(
        json.dumps({"prompt": "What is the capital of France?", "expected": ["Paris", MARKUP]})
    )
    shutil.copytree(broken("loops"), name := "<b>" + "long" * 30)
    assert main(["compare", name, "--check", "own.jsonl", "--output_dir", "out"]) == 1
    assert "\x1b[2J" not in capsys.readouterr().out
    with sync_playwright() as playwright:
        browser, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")), []
        for width in (1280, 360):
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.on("request", lambda request: requests.append(request.url))
            page.goto(address := Path("out/compare.html").absolute().as_uri())
            assert page.inner_text("h1") == page.title() and page.title().startswith("The tuned model is worse on")
            for summary in page.locator("summary").all():
                summary.click()
            assert '<script>document.title = "run"</script>' in page.inner_text("body") and name in page.inner_text(
                "header"
            )
            assert page.locator("script, img").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            base, tuned = (page.locator(".pair").first.locator("> div").nth(n).bounding_box() for n in (1, 2))
            assert base["y"] == tuned["y"] and base["x"] + base["width"] <= tuned["x"] + 1
    assert set(requests) == {address}
