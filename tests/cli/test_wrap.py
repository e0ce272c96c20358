import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trl
import yaml
from transformers import default_data_collator

from hfplugins.cli.main import main
from hfplugins.cli.plugins import build_plugins
from hfplugins.cli.recipe import read_plugins
from hfplugins.cli.run import run
from tests import tiny, training
from tests.cli.project import LISA, ROOT, distance
from tests.cli.test_launch import launch
from tests.libraries import needs_recipes

SCRIPTS = Path(trl.__file__).parent / "scripts"
WRAP = [sys.executable, "-m", "hfplugins", "wrap", "--plugins", "plugins.yaml"]
TWO_TRAINERS = """
import os, sys
assert "torch" not in sys.modules and sys.argv[1:] == ["--plugins", "-x"]
import beside
from hfplugins import VaccineCallback
from tests import training
os.chdir("train")
for folder in ("first", "second"):
    training.trainer(folder, VaccineCallback()).train()
sys.exit(0)
"""


def wrap(*words):
    return subprocess.run([*WRAP, *map(str, words)], capture_output=True, text=True)


def configure(project, rows, **settings):
    """TRL's scripts take a folder of data. They ignore the `plugins` key, so one file serves for both."""
    Path("data").mkdir()
    Path(rows).rename("data/train.jsonl")
    return project.recipe(dataset_name="data", use_cpu=True, plugins=[LISA], optim="sgd", learning_rate=0.1, **settings)


@needs_recipes
def test_trls_own_script_trains_what_the_recipe_does(project):
    Path("plugins.yaml").symlink_to(recipe := configure(project, "pairs.jsonl"))
    result = wrap(SCRIPTS / "dpo.py", "--config", recipe)
    assert result.returncode == 0, result.stderr
    run(recipe, ["--trainer", "dpo", "--output_dir", "same"])
    run(recipe, ["--trainer", "dpo", "--output_dir", "plain", "--plugins", "[]"])
    assert distance("out", "same") < 1e-6 < 1e-4 < distance("out", "plain")
    assert main(["report", "out", "plain"]) == 0


@needs_recipes
@pytest.mark.launches
def test_trls_script_under_zero3_trains_the_weights_of_one_process(project):
    Path("recipes").symlink_to(ROOT / "recipes")
    run(recipe := configure(project, "train.jsonl"), ["--output_dir", "one", "--gradient_accumulation_steps", "2"])
    launcher = ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml"]
    launch([*launcher, "-m", "hfplugins", "wrap", "--plugins", recipe, str(SCRIPTS / "sft.py"), "--config", recipe])
    assert json.loads(Path("out/checkpoint-4/hfplugins/manifest.json").read_text())["layout"] == "zero3"
    assert distance("out", "one") < 1e-6


def test_a_script_runs_as_under_python_and_each_trainer_gets_its_own_plugins(project):
    Path("train").mkdir()
    Path("train/beside.py").touch()
    Path("train/script.py").write_text(TWO_TRAINERS)
    Path("plugins.yaml").write_text(yaml.safe_dump([LISA]))
    result = wrap("train/script.py", "--plugins", "-x")
    assert result.returncode == 0, result.stderr
    first, second = (json.loads(Path(f"train/{n}/trainer_state.json").read_text()) for n in ("first", "second"))
    assert first["log_history"][:4] == second["log_history"][:4]
    assert {"lisa/phase", "vaccine/clean_loss"} <= first["log_history"][0].keys()


def test_a_program_is_followed_into_its_child_and_keeps_its_own_sitecustomize(project, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import builtins\nbuiltins.customised = True\n")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').resolve()}{os.pathsep}{ROOT}")
    Path("child.py").write_text("assert customised\nfrom tests import training\ntraining.trainer('out').train()\n")
    Path("plugins.yaml").write_text(yaml.safe_dump([LISA]))
    result = wrap("sh", "-c", "python child.py")
    assert result.returncode == 0, result.stderr
    assert "lisa/phase" in json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]


def test_a_process_that_got_the_path_and_not_the_plugins_does_not_train(project):
    """As on the other machines of DeepSpeed's launcher."""
    Path("child.py").write_text("from transformers import Trainer\nTrainer()\n")
    Path("plugins.yaml").write_text("plugins:\n  - name: vaccine\n")
    result = wrap("env", "-u", "HFPLUGINS_WRAP", "python", "child.py")
    assert result.returncode and "Start it on each one" in result.stderr


def test_a_program_gets_the_schedulers_signal_and_its_exit_code_is_ours(project):
    Path("plugins.yaml").write_text("plugins:\n  - name: vaccine\n")
    program = "trap 'exit 9' TERM; sleep 0.5; echo ready; while :; do sleep 0.1; done"
    with subprocess.Popen([*WRAP, "sh", "-c", program], stdout=subprocess.PIPE, text=True) as wrapper:
        assert "ready\n" in wrapper.stdout
        wrapper.terminate()
    assert wrapper.returncode == 9


@pytest.mark.parametrize(
    ("plugin", "script", "code", "message"),
    [
        ("vaccine", "exit()", 2, "without training"),
        ("vaccine", "exit(7)", 7, ""),
        ("vacine", "exit(7)", 2, "Did you mean `vaccine`"),
    ],
)
def test_a_script_that_never_trains_or_a_bad_plugin_fails_loudly(project, plugin, script, code, message):
    Path("plugins.yaml").write_text(f"plugins:\n  - name: {plugin}\n")
    Path("script.py").write_text(script)
    result = wrap("script.py")
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (code, True, False)


@pytest.mark.parametrize(
    ("family", "name", "text"),
    [
        ("llama", "side.txt", "The ox naps.\nThe heron hums.\n"),
        ("bert", "side.csv", "sentence1,label\nThe ox naps.,1\nThe heron hums.,0\n"),
    ],
)
def test_the_files_of_run_clm_and_run_glue_are_side_data_beside_their_padded_rows(project, family, name, text):
    Path(name).write_text(text)
    Path("plugins.yaml").write_text(yaml.safe_dump([LISA | {"alignment_dataset": name}]))
    (entry,) = build_plugins(read_plugins("plugins.yaml"))
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7] if family == "llama" else 0}] * 4

    def weights(*callbacks):
        built = training.trainer("out", *callbacks, model=tiny.model(family), rows=rows)
        built.data_collator = default_data_collator
        return training.trained(built)

    assert (weights(entry.callback) - weights()).abs().max() > 1e-3


@pytest.mark.parametrize(("script", "message"), [("pyhton", "no script pyhton"), ("side.jsonl", "lists no plugins")])
def test_a_missing_script_or_list_is_named(project, capsys, script, message):
    assert main(["wrap", "--plugins", project.recipe(), script]) == 2
    assert message in capsys.readouterr().err
