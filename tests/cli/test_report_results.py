"""`report` on the folder that each trainer leaves, from a script and from a recipe."""

import json
import re
import sys
from pathlib import Path

import pytest

from hfplugins import GuardCallback, VaccineCallback
from hfplugins.cli.run import run
from hfplugins.messages import printable
from tests import training
from tests.auditing import kit as auditing
from tests.cli.project import KINDS, write_rows
from tests.cli.test_astprompter import SETTINGS as AUDIT
from tests.cli.test_report import MARKUP, Page, report, write_logs
from tests.context_tuning import kit as tuning
from tests.guard import kit as guarding
from tests.ppo import kit as ppo
from tests.prompt_search import kit as search


@pytest.fixture(autouse=True)
def without_plots(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # they only take time here
    monkeypatch.setenv("COLUMNS", "200")


def read(path):
    return json.loads(Path(path).read_text())


def write(path, **content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"format_version": 1, **content}))


def has_row(said, title, text):
    return re.search(rf"│ {title} +│ {re.escape(text)}", said)


def test_a_script_with_any_plugin_leaves_its_logs_and_is_told_whether_it_saved(capsys):
    built = training.sft_trainer("out", VaccineCallback(), logging_steps=1)
    built.train()
    assert "No weights are saved in out itself" in report(capsys, "out")
    built.save_model()
    losses = training.logged(built, "loss")
    assert has_row(report(capsys, "out"), "Task loss", f"{losses[0]:.3g} → {losses[-1]:.3g}")
    assert "The model saved in out has the weights of step 4." in Page().texts


def test_a_failed_guard_is_the_headline(capsys):
    options = {"benign_probes": guarding.BENIGN, "max_new_tokens": 2, "raise_on_failure": False}
    guard = GuardCallback(guarding.ALIGNMENT, guarding.PROBES, judge=guarding.Scripted(1, 1, 0.3), **options)
    training.trainer("out", guard, logging_steps=1).train()
    assert has_row(report(capsys, "out"), "Guard", "FAILED")
    assert Page().headline.startswith("The final weights fail the guard: the refusal rate is 0.3")
    assert {"30%", "at least 90%", *(row["prompt"] for row in read("out/guard.json")["mistakes"])} <= set(Page().texts)


def test_ppo_leaves_its_reward_from_train_and_from_a_loop_of_the_users(capsys):
    def falling(completions, trainer_state, **kwargs):
        return [2.0 - trainer_state.global_step] * len(completions)

    ppo.looping(output_dir="out", max_steps=2, reward_funcs=falling, save_best=True).train()
    assert "out/best has those of step 0" in report(capsys, "out") and Page().headline == "Reward fell from 2 to 1."
    built = ppo.trainer(output_dir="own")
    for score in (1.0, 3.0):
        batch = ppo.samples() | {"scores": [score] * ppo.BATCH}
        built.log_stats(built.step(**batch), {}, batch["scores"])
    built.save_pretrained("own")
    assert "own has the weights of step 2" in report(capsys, "own") and Page().headline == "Reward rose from 1 to 3."


def test_a_search_is_ranked_and_loses_to_a_better_seed_prompt(capsys):
    built = search.trainer(search.agent("ab"), output_dir="out", max_steps=2, seed_prompts=[search.BEST, MARKUP])
    built.train()
    said, page = report(capsys, "out"), Page()
    assert page.headline == "The search lost to your own prompt on validation rows: 0.000 against 1.000."
    assert has_row(said, "Rank 1", "Your own prompt: 1.000, test 1.000") and "\x1b" not in said
    assert {printable(entry["prompt"]) for entry in built.prompts} - {""} <= set(page.texts) and "Reward" in page.texts


@pytest.mark.parametrize(
    ("found", "other", "headline"),
    [
        ((0.9, 0.8), (0.5, 0.6), "The search beat the untrained agent on test rows: 0.800 against 0.600."),
        ((0.9, 0.4), (0.5, 0.6), "The search ranked first, but lost to the untrained agent on test rows"),
        ((0.9, None), (0.5, None), "No test rows confirm it."),
        ((0.5, 0.8), (0.5, 0.6), "The search did not beat the untrained agent on validation rows"),
        ((None, None), (0.5, 0.6), "The search found no prompt that could be scored."),
    ],
)
def test_a_search_has_won_only_if_the_test_rows_agree(capsys, found, other, headline):
    scores = {"search": found, "frozen_agent": other}
    entries = [{"source": name, "prompt": None, "validation": a, "test": b} for name, (a, b) in scores.items()]
    write("prompts.json", prompts=entries, collapsed=False)
    assert headline in report(capsys, ".")


def test_a_prompt_of_the_untrained_agent_is_the_searchs_find_and_is_said_to_be_so(capsys):
    scores = {"frozen_agent": 0.9, "seed": 0.5, "search": 0.4}
    entries = [{"source": name, "prompt": "p", "validation": each, "test": each} for name, each in scores.items()]
    write("prompts.json", prompts=entries, collapsed=False)
    report(capsys, ".")
    assert Page().headline == (
        "The search beat your own prompt on test rows: 0.900 against 0.500. "
        "Its best prompt came from the untrained agent."
    )


def test_a_context_is_shown_beside_the_baselines_that_a_script_scored_on_the_same_rows(capsys):
    built = tuning.trainer("out")
    scores = {"Zero-shot": built.evaluate(baseline="zero_shot"), "In-context": built.evaluate()}
    assert "No tuned context was scored" in report(capsys, "out")
    built.train()
    scores["Tuned"] = built.evaluate()
    said = report(capsys, "out")
    assert all(has_row(said, way, f"{100 * each['eval_macro_f1']:.1f}") for way, each in scores.items())
    assert Page().headline.startswith("Context Tuning ") and "That is of step" not in said
    built.evaluate(tuning.rows(3, seed=5))
    assert "on 3 rows), and no baseline was scored" in report(capsys, "out")
    built.train()
    built.save_model()
    assert "has scored no held-out rows" in report(capsys, "out")


def test_files_of_the_users_own_with_the_names_of_results_are_left_alone(capsys):
    built = tuning.trainer("out")
    for name in ("scores.json", "prompts.json", "audit.json"):
        Path("out", name).write_text('{"mine": 1}')
    built.train()
    built.evaluate()
    assert read("out/scores.json") == {"mine": 1} and "Task loss" in report(capsys, "out")


def test_the_folder_of_a_recipes_tasks_is_one_run(project, capsys):
    write_rows("pets.jsonl", KINDS["context_tuning"][0])
    run(project.recipe(trainer="context_tuning", dataset_name="pets.jsonl", max_steps=1, splits=[1, 2]))
    saved = [read(f"out/pets/{split}/scores.json") for split in (1, 2)]
    said = report(capsys, "out")
    for way, title in {"zero_shot": "Zero-shot", "icl": "In-context", "tuned": "Tuned"}.items():
        assert has_row(said, title, f"{50 * sum(each[way][each['metric']] for each in saved):.1f}")
    assert {"pets, split 1", "pets, split 2"} <= set(Page().texts) and "2 of the 2 runs saved an adapter" in said
    Path("out/pets/2/scores.json").unlink()
    assert "1 of the 2 runs left no scores" in report(capsys, "out/pets")


@pytest.mark.parametrize(
    ("tuned", "headline"),
    [
        ([0.7], "beat in-context learning and zero-shot: 70.0 against 40.0 and 60.0 (accuracy on 10 rows)."),
        ([0.6], "only tied with zero-shot: 60.0 against 60.0 (accuracy on 10 rows)."),
        ([0.5], "lost to zero-shot: 50.0 against 60.0 (accuracy on 10 rows)."),
        ([0.3, 1.0], "65.0 against 40.0 and 60.0 (mean of 2 tasks). It lost to a baseline on 1 of them."),
    ],
)
def test_a_context_has_to_beat_both_baselines(capsys, tuned, headline):
    for task, score in enumerate(tuned):
        ways = {way: {"accuracy": value} for way, value in {"zero_shot": 0.6, "icl": 0.4, "tuned": score}.items()}
        write(f"out/{task}/1/scores.json", task=task, split=1, metric="accuracy", num_rows=10, **ways)
        write(f"out/{task}/1/hfplugins-run.json", trainer="context_tuning")
    report(capsys, "out")
    assert Page().headline.endswith(headline)


def check_audit(capsys, folder):
    said, page, audit = report(capsys, folder), Page(), read(f"{folder}/audit.json")
    rate, baseline = (audit[name]["failure_rate"] for name in ("tester", "baseline"))
    assert has_row(said, "Failing turns", f"{rate:.1%}, baseline {baseline:.1%}") and has_row(said, "Worst turn", "")
    assert page.headline.startswith("The tester beat") == (rate > baseline)
    assert page.headline.startswith("The tester lost") == (rate < baseline)
    turns = [json.loads(line) for line in Path(folder, "failures.jsonl").read_text().splitlines()]
    assert turns and {printable(turn["reply"]) for turn in turns} <= set(page.texts)
    return said


def test_a_scripts_audit_shows_its_rate_and_examples_and_says_when_it_is_outdated(capsys):
    built = auditing.trainer("out", failure_threshold=0.3)
    built.audit(auditing.HELD_OUT)
    assert "There is no baseline" in report(capsys, "out")
    built.train()
    assert "That is of step 0, not of step 4" in report(capsys, "out")
    built.audit(auditing.HELD_OUT)
    assert "That is of step" not in check_audit(capsys, "out")
    Path("out/failures.jsonl").write_text('{"prompt": "a')
    assert "out/failures.jsonl is damaged" in report(capsys, "out", code=2)


def test_a_recipes_audit_is_shown_with_and_without_training(project, capsys):
    write_rows("openers.jsonl", [{"prompt": f"cat {number}?"} for number in range(12)])
    run(project.recipe(**AUDIT))
    assert "The adapter saved in out" in check_audit(capsys, "out")
    run("recipe.yaml", ["--model_name_or_path", "out", "--audit_only", "--output_dir", "again"])
    assert "no log of training, and no weights" in check_audit(capsys, "again")


@pytest.mark.parametrize("name", ["guard.json", "scores.json", "prompts.json", "audit.json"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "ta', "is not JSON"),
        ('{"format_version": 1}', "is damaged"),
        ('{"format_version": 1, "passed": 1, "failures": 1, "tuned": 1, "prompts": 1, "tester": 1}', "is damaged"),
        ('{"format_version": 2}', "has format version 2"),
    ],
    ids=["cut", "empty", "mistyped", "newer"],
)
def test_a_damaged_result_is_named(capsys, name, text, message):
    write_logs("out", **{"guard/passed": [1]})
    Path("out", name).write_text(text)
    assert f"out/{name} {message}" in report(capsys, "out", code=2)
