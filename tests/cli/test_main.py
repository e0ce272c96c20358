import os
import re
import subprocess
import sys

import pytest

import hfplugins
from hfplugins.cli.main import main
from hfplugins.versions import NEEDS
from tests.cli.project import KINDS
from tests.libraries import before, needs_recipes


def python(*words, env=None):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, env=env, timeout=120)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--help"], "demo"),
        (["--version"], hfplugins.__version__),
        (["run", "--help"], "--plugins.lisa.rho"),
        (["check", "--help"], "--accelerate_config"),
        (["wrap", "--help"], "COMMAND"),
        (["compare", "--help"], "TUNED"),
        (["report", "--help"], "RUN"),
        (["demo", "--help"], "--model"),
    ],
)
def test_help_and_version_import_no_heavy_library(words, said):
    result = python("-X", "importtime", "-m", "hfplugins", *words)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert said in result.stdout
    assert "hfplugins.cli.main" in imported
    assert not imported & {"torch", "transformers", "datasets"}


def test_a_mistake_is_one_line_and_exit_code_2(tmp_path):
    result = python("-m", "hfplugins", "run", str(tmp_path / "absent.yaml"))
    assert result.returncode == 2
    assert result.stderr == f"hfplugins: error: Cannot read {tmp_path}/absent.yaml: No such file or directory.\n"


@pytest.mark.parametrize("words", [["train"], ["--vers"], ["run"], ["check"], ["run", "--config", "recipe.yaml"]])
def test_a_wrong_command_line_is_refused(words, capsys):
    assert main(words) == 2
    assert "error" in capsys.readouterr().err


@before(**NEEDS["A recipe"])
@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_names_the_libraries_that_are_too_old_for_it(project, command, kind):
    said = python("-m", "hfplugins", command, project.recipe(trainer=kind))
    assert said.returncode == 2 and not os.path.exists("out")
    assert re.fullmatch(r"hfplugins: error: A recipe needs \w+ [\d.]+ or later \(found .*\n", said.stderr)


def test_every_public_name_can_be_imported():
    result = python("-c", "from hfplugins import *; from hfplugins.ppo import *")
    assert result.returncode == 0, result.stderr


@needs_recipes
def test_env_reaches_the_libraries_before_they_load_and_telemetry_is_off(project):
    project.recipe(env={"HF_HUB_ETAG_TIMEOUT": 77}, dataset_name="absent.jsonl")
    script = (
        "from hfplugins.cli.main import main; main(['run', 'recipe.yaml']);"
        "from huggingface_hub import constants as c; print(c.HF_HUB_ETAG_TIMEOUT, c.HF_HUB_DISABLE_TELEMETRY)"
    )
    unset = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and name != "DO_NOT_TRACK"}
    assert python("-c", script, env=unset).stdout.splitlines()[-1] == "77 True"
