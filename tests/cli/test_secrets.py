"""Nothing that a command writes or prints holds a value that may be a secret, and a change to one is still noticed."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import yaml
from transformers import TrainerCallback

from hfplugins.cli.main import main
from hfplugins.cli.run import run
from tests.cli.project import KINDS, STOP, crash, write_rows

SECRET, PIN = "s3cr3t-0f-a-user", 90817263
NOTIFY = {
    "name": f"{__name__}:Notify",
    "openai_key": f"sk-{SECRET}",
    "headers": {"Authorization": f"Bearer {SECRET}"},
    "webhook": f"https://hooks.invalid/services/{SECRET}",
    "pin": PIN,
}


class Notify(TrainerCallback):
    def __init__(self, openai_key=None, headers: dict | None = None, pin: int = 0, signature=SECRET, **others):
        if others.get("strict"):
            raise ValueError(f"{openai_key} is not a key that I know")


def holders(folder, *secrets):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [path.name for path in files if any(str(secret).encode() in path.read_bytes() for secret in secrets)]


def test_no_file_of_a_run_holds_a_token_or_an_argument_of_a_users_callback(project, capsys, caplog):
    loading = {"token": SECRET, "proxies": {"https": f"http://me:{SECRET}@proxy.invalid"}}
    private = {"hub_token": SECRET, "env": {"WANDB_API_KEY": SECRET}, "model_init_kwargs": loading}
    run(project.recipe(plugins=[NOTIFY], save_steps=2, **private))
    assert huggingface_hub.get_token() == SECRET  # a push still finds it
    assert main(["report", "out", "--output", "out/report.html"]) == 0
    assert holders("out", SECRET, PIN) == []
    assert SECRET not in "".join(capsys.readouterr()) + caplog.text


def test_a_push_without_a_plugin_holds_neither_the_record_nor_the_pickled_arguments(project, hub):
    run(project.recipe(push_to_hub=True, hub_strategy="checkpoint", save_steps=2))
    names = {Path(name).name for name in hub.files}
    assert "model.safetensors" in names and not names & {"hfplugins-run.json", "training_args.bin"}


WATCH = {"name": "watch", "probes": [SECRET], "benign_probes": [f"a {SECRET}"], "judge": [SECRET], "max_new_tokens": 1}
TEXTS = {
    "sft": {"plugins": [WATCH], "dataset_kwargs": {SECRET: 1}},
    "ppo": {"tracker_kwargs": {"mlflow": {"uri": SECRET}}},
    "stableprompt": {"seed_prompts": [SECRET], "meta_prompt": SECRET + "{examples}", "max_prompt_tokens": 2},
    "astprompter": {"system_prompt": SECRET, "tester_instruction": SECRET},
}


class Halt(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        raise KeyboardInterrupt


@pytest.mark.parametrize("kind", TEXTS)
def test_the_record_holds_none_of_the_users_texts_and_mappings(project, kind):
    rows, keys = KINDS[kind]
    write_rows("train.jsonl", rows)
    plugins = [{"name": f"{__name__}:Halt"}, *TEXTS[kind].get("plugins", [])]
    assert main(["run", project.recipe(trainer=kind, **keys | TEXTS[kind] | {"plugins": plugins})]) == 130
    assert SECRET not in Path("out/hfplugins-run.json").read_text()


def test_equal_values_have_other_digests_in_another_run(project):
    recipe = project.recipe(plugins=[NOTIFY], max_steps=1)
    run(recipe), run(recipe, ["--output_dir", "other"])
    one, other = (json.loads(Path(name, "hfplugins-run.json").read_text()) for name in ("out", "other"))
    assert one["plugins"]["notify"]["pin"] != other["plugins"]["notify"]["pin"]


def test_a_changed_private_value_is_named_and_not_shown(project, caplog):
    recipe = project.recipe(plugins=[STOP, NOTIFY], save_steps=1)
    crash(recipe, 1)
    for option, value in {"openai_key": "sk-another", "pin": "55667788", "headers": "{a: another}"}.items():
        said = project.error(f"--plugins.notify.{option}", value)
        assert f"  plugins.notify.{option}: changed\nRestore" in said
        assert not any(text in said for text in (SECRET, str(PIN), "another}", "-another", "55667788"))
    assert "plugins.notify.channel: is new" in project.error("--plugins.notify.channel", "7")
    run(recipe)
    assert "Resuming from out/checkpoint-1." in caplog.messages


def test_a_run_goes_on_with_a_new_key(project, caplog):
    recipe = project.recipe(plugins=[STOP, NOTIFY | {"api_key": "old"}], hub_token="old", save_steps=1)
    crash(recipe, 1)
    crash(recipe, 2, "--plugins.notify.api_key", "new", "--hub_token", "new")
    assert "Resuming from out/checkpoint-1." in caplog.messages
    new = ["--plugins.notify.openai_key", "new"]
    assert "--resume_from_checkpoint out/checkpoint-" in project.error(*new)
    run(recipe, [*new, "--resume_from_checkpoint", "out/checkpoint-2", "--output_dir", "on"])
    assert "Resuming from out/checkpoint-2." in caplog.messages


def test_a_printed_command_has_placeholders_for_private_flags(project):
    project.recipe(plugins=[NOTIFY])
    flags = ["--hub_token", SECRET, f"--plugins.notify.pin={PIN}", "--env", f"{{KEY: {SECRET}}}"]
    flags += ["--learning_rate", "1e-4", "--output_dir", "runs/a"]
    shown = (
        "--hub_token '<HUB_TOKEN>' --plugins.notify.pin '<PIN>' --env '<ENV>' --learning_rate 1e-4 --output_dir runs/a"
    )
    assert f"hfplugins run recipe.yaml {shown}\n" in project.check(*flags)
    assert f"hfplugins run recipe.yaml {shown} --num_processes 2\n" in project.error(*flags, "--num_processes", "2")


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("settings", "flags", "said"),
    [
        ({"plugins": [NOTIFY | {"strict": True}]}, [], "<openai_key> is not a key that I know"),
        ({"plugins": [NOTIFY | {"headers": SECRET * 9}]}, [], "`plugins.notify.headers` must be a mapping"),
        ({"plugins": [NOTIFY]}, ["--plugins.notify.pin", SECRET[::-1]], "`plugins.notify.pin` must be a whole number"),
        ({"hub_token": [SECRET]}, [], "`hub_token` must be text"),
        ({"env": {"KEY": {"a": SECRET}}}, [], "`env.KEY` must be text"),
        ({}, ["--hub_token", f"-{SECRET}"], "Unexpected"),
        ({"dataset_name": f"https://me:{SECRET}@files.invalid/a.jsonl?sig={SECRET}"}, [], "files.invalid/a.jsonl does"),
    ],
)
def test_a_refusal_quotes_no_secret(project, command, settings, flags, said):
    project.recipe(**settings)
    error = project.error(*flags, command=command)
    assert said in error and SECRET[:8] not in error and SECRET[::-1] not in error


@pytest.mark.parametrize("mark", "*!")
def test_an_unquoted_secret_that_is_not_yaml_is_not_quoted(project, mark):
    project.recipe(f"hub_token: {mark}{SECRET}\n")
    error = project.error()
    assert "line 10" in error and "needs quotes" in error and SECRET not in error


def test_wrap_quotes_no_secret(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("plugins.yaml").write_text(yaml.safe_dump([NOTIFY | {"strict": True}]))
    Path("train.py").write_text("")
    assert main(["wrap", "--plugins", "plugins.yaml", "train.py"]) == 2
    assert "<openai_key> is not a key that I know" in capfd.readouterr().err
