import importlib
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfplugins.cli.main import main
from hfplugins.cli.recipe import read_recipe
from hfplugins.cli.run import run
from hfplugins.cli.settings import defaults, read_settings
from hfplugins.cli.values import convert
from hfplugins.cli.yaml_text import MOST_BYTES, MOST_LEVELS, MOST_VALUES, load_yaml
from hfplugins.errors import UsageError
from tests.cli.project import build_trainer, distance
from tests.libraries import needs_recipes

KINDS = ["sft", "dpo"]


def classes(kind):
    pytest.importorskip("trl.chat_template_utils")  # which the jobs import
    from hfplugins.cli.jobs.sft_and_dpo import DPOJob, SFTJob

    return {"sft": SFTJob, "dpo": DPOJob}[kind].classes


def read(text, *flags):
    Path("recipe.yaml").write_text(text)
    return read_settings(read_recipe("recipe.yaml", flags), classes("sft"))[0]


@needs_recipes
@pytest.mark.parametrize(("kind", "data"), [("sft", "train.jsonl"), ("dpo", "pairs.jsonl")])
@pytest.mark.parametrize("use_peft", [False, True])
def test_a_trl_config_trains_the_same_weights_as_trl(project, kind, data, use_peft):
    mixture = [{"path": "json", "data_files": data}]
    recipe = project.recipe(dataset_name=..., datasets=mixture, use_peft=use_peft, use_cpu=True, lora_r=2)
    script = importlib.import_module(f"trl.scripts.{kind}")
    script.main(*script.make_parser().parse_args_and_config(["--config", recipe, "--output_dir", "by_trl"]))
    run(recipe, ["--trainer", kind])
    run(recipe, ["--trainer", kind, "--output_dir", "slower", "--learning_rate", "1e-3"])
    assert distance("out", "by_trl") == 0 < distance("slower", "by_trl")


@needs_recipes
@pytest.mark.parametrize("kind", KINDS)
def test_every_default_of_trl_can_be_written_in_a_recipe(project, kind):
    values = defaults(classes(kind))
    project.recipe(**values)
    assert read_settings(read_recipe("recipe.yaml"), classes(kind)) == (values, {})


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("learning_rate", "1e-5", 1e-5),
        ("learning_rate", "'2.5E-4'", 2.5e-4),
        ("save_strategy", "no", "no"),
        ("bf16", "no", False),
        ("bf16", "'false'", False),
        ("max_steps", "1e3", 1000),
        ("max_length", "null", None),
        ("model_revision", "0123456", "0123456"),
        ("run_name", "1.10", "1.10"),
        ("output_dir", "2025-01-31", "2025-01-31"),
        ("test_split_size", "100", 100),
        ("lora_target_modules", "all-linear", ["all-linear"]),
        ("report_to", "[wandb, tensorboard]", ["wandb", "tensorboard"]),
        ("lr_scheduler_kwargs", "{min_lr: 1e-6, a: no, b: '1'}", {"min_lr": 1e-6, "a": False, "b": "1"}),
        ("fsdp", "true", True),
    ],
)
def test_a_value_is_read_by_the_type_of_its_key_from_file_or_flag(project, key, text, value):
    for found in (read(f"{key}: {text}")[key], read("seed: 1", f"--{key}", text.strip("'"))[key]):
        assert (found, type(found)) == (value, type(value))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_any_number_that_python_prints_reads_back_and_stays_text_where_text_is_wanted(number):
    written = load_yaml(f"key: {number!r}", "a recipe")["key"]
    assert convert("key", written, float) == number
    assert convert("key", written, str) == repr(number)


def test_flags_override_the_file_in_every_spelling_of_trl(project):
    text = "seed: 1\nmax_steps: 5\npacking: false\nremove_unused_columns: true\nlora_r: 2\nlora_target_modules: [a]"
    flags = "--seed=2 --max-steps -1 --packing --no_remove_unused_columns --lora_target_modules b c"
    assert read(text, *flags.split()) == {
        "seed": 2,
        "max_steps": -1,
        "packing": True,
        "remove_unused_columns": False,
        "lora_r": 2,
        "lora_target_modules": ["b", "c"],
    }


def test_a_merge_key_may_be_overridden_without_counting_as_a_repeat(project):
    assert read("<<: {seed: 1, max_steps: 2}\nseed: 3") == {"seed": 3, "max_steps": 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(project, encoding):
    Path("recipe.yaml").write_bytes("run_name: café\r\nseed: 1\r\n".encode(encoding))
    assert read_recipe("recipe.yaml").settings == {"run_name": "café", "seed": "1"}


def test_a_recipe_in_a_code_page_is_refused_with_its_line(project):
    Path("recipe.yaml").write_bytes("seed: 1\r\nrun_name: café\r\n".encode("cp1252"))
    assert "recipe.yaml, line 2: byte 0xe9 is not valid utf-8. Save the file as UTF-8." in project.error()


def test_a_recipe_can_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"seed: 1")
    os.close(writing)
    assert read_recipe(f"/dev/fd/{reading}").settings == {"seed": "1"}
    os.close(reading)


def test_a_negative_number_is_a_value_and_no_flag(project):
    assert read("seed: 1", "--eval_delay", "-1e-3", "--seed", "2") == {"seed": 2, "eval_delay": -0.001}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("torch_dtype: bfloat16", "write `dtype`"),
        ("warmup_ratio: 0.1", "write `warmup_steps`"),
        ("max_seq_length: 64", "write `max_length`"),
        ("evaluation_strategy: steps", "write `eval_strategy`"),
        ("group_by_length: true", "write `train_sampling_strategy: group_by_length`"),
        ("overwrite_output_dir: true", "remove it. A run resumes in its `output_dir`"),
    ],
)
def test_a_key_of_an_earlier_trl_is_answered_with_what_replaced_it(project, kind, line, said):
    project.recipe(line, trainer=kind)
    assert said in project.early_error()


@pytest.mark.parametrize(
    ("more", "flags", "said"),
    [
        ("lerning_rate: 1", "", "unknown key `lerning_rate` for the `sft` trainer. Did you mean `learning_rate`?"),
        ("plugin: []", "", "Did you mean `plugins`?"),
        ("beta: 0.1", "", "unknown key `beta` for the `sft` trainer"),
        ("", "--learning_r 1", "Unknown flag `--learning_r` for the `sft` trainer. Did you mean `learning_rate`?"),
        ("", "--learning_rate", "`--learning_rate` needs a value"),
        ("", "--seed 1 2", "`seed` must be a whole number"),
        ("", "-seed 1", "Unexpected `-seed`"),
        ("", "-- 1", "Unexpected `--`"),
        ("env:\n\xa0\xa0A: b\n  B: c", "", "line 11: YAML needs a plain space here"),
        ("dataset_encoding: klingon", "", "Invalid `dataset_encoding`: unknown encoding: klingon"),
        ("trainer: dop", "", "`trainer` cannot be `dop`. Did you mean `dpo`?"),
        ("max_steps: 9", "", "line 10: `max_steps` is already set on line 4"),
        ("seed: 1.5", "", "`seed` must be a whole number; got '1.5'"),
        ("seed:", "", "`seed` has no value"),
        ("weight_decay: 0,1", "", "`weight_decay` must be a number; got '0,1'"),
        ("weight_decay: .nan", "", "`weight_decay` must be a number"),
        ("packing: maybe", "", "`packing` must be true or false"),
        ("save_strategy: epochs", "", "Did you mean `epoch`?"),
        ("dtype: bf16", "", "`dtype` cannot be `bf16`"),
        ("datasets: [{pth: json}]", "", "`datasets` has no option `pth`. Did you mean `path`?"),
        ("fp16: true", "--bf16", "At most one of fp16 and bf16"),
        ("report_to: wanbd", "", "`wanbd`, which is not an installed logger"),
        ("env: [A]", "", "`env` must map"),
        ("env:\n\tA: b", "", "Replace the tab with spaces"),
        ("env: &loop {A: *loop}", "", "recursive"),
        ("seed: !!binary AA==", "", "line 10: the tag 'tag:yaml.org,2002:binary' is not allowed"),
        ("seed:\xa01\n\n\npacking: true", "", "line 10: YAML needs a plain space here"),
        ("seed: !!int 'x'", "", "`seed` must be a whole number"),
        ("run_name: a\x01", "", "line 10: YAML does not allow the character U+0001"),
        ("", "--per_device_train_batch_size 0", "`per_device_train_batch_size` must be a whole number, 1 or more"),
        ("", "--max_steps 0", "would have no steps"),
        ("", "--optim lomo", "`optim` is lomo, with these settings: "),
        ("", "--adam_beta1 2", "Invalid beta parameter"),
        ("", "--mixed_precision bf17", "Did you mean `bf16`?"),
        ("lr_scheduler_type: cosine_with_min_lr", "", "`lr_scheduler_kwargs`: One of min_lr"),
        ("dataset_streaming: true", "--max_steps -1", "the run needs `max_steps`"),
        ("", "--dataset_name null", "names no data"),
    ],
)
def test_a_wrong_setting_is_explained_before_a_model_loads(project, more, flags, said):
    project.recipe(more)
    assert said in project.early_error(*flags.split())


def test_a_recipe_cannot_run_python(project):
    project.recipe("run_name: !!python/object/apply:os.mkdir [made]")
    assert "line 10" in project.error()
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("text", "said"), [("", "is empty"), ("- a", "not a YAML mapping"), ("seed: 1", "has no `model_name_or_path`")]
)
def test_a_file_that_is_no_recipe_is_refused(project, text, said):
    Path("recipe.yaml").write_text(text)
    assert said in project.error()


def test_a_folder_that_holds_no_model_is_named(project):
    project.recipe()
    assert "Cannot load the model `no_model`" in project.early_error()
    assert "./absent, which is not a folder" in project.error("--model_name_or_path", "./absent")


def test_nothing_is_pushed_or_reported_unless_asked(project):
    args = build_trainer(project.recipe()).args
    assert (args.push_to_hub, args.report_to) == (False, [])


def doubling(first, pattern):
    """A few lines that stand for a billion values."""
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} " + pattern.replace("#", f"*a{n}") for n in range(9))]
    )


PAST_A_LIMIT = {
    "size": ("#" * MOST_BYTES + "\na: 1", "KiB, the limit for settings"),
    "nesting": ("a: " + "[" * 5000 + "]" * 5000, "20 levels of nesting"),
    "nesting by aliases": (doubling("x", "[[[#]]]"), "20 levels of nesting"),
    "aliases": (doubling("x", "[" + "#, " * 10 + "]"), "10,000 keys and values"),
    "merges": (doubling("{x: 1}", "{<<: [" + "#, " * 10 + "]}"), "10,000 keys and values"),
    "text by aliases": (doubling("x" * 10_000, "[#, #]"), "256 KiB of text"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_yaml_past_a_limit_is_refused_wherever_it_is_given(project, capsys, limit):
    text, said = PAST_A_LIMIT[limit]
    Path("big.yaml").write_text(text)
    Path("train.py").touch()
    recipe, flow = project.recipe(), "{" + text.replace("\n", ",\n") + "}"
    for words in (
        ["check", "big.yaml"],
        ["wrap", "--plugins", "big.yaml", "train.py"],
        ["check", recipe, "--accelerate_config", "big.yaml"],
        ["run", recipe, "--plugins", flow],
        ["run", recipe, "--lr_scheduler_kwargs", flow],
    ):
        assert main(words) == 2
        assert said in capsys.readouterr().err, words[:3]


def test_the_limits_are_the_stated_ones():
    for within, past in [
        ("[" * MOST_LEVELS + "]" * MOST_LEVELS, "[" * MOST_LEVELS + "a" + "]" * MOST_LEVELS),
        ("[&a [" + "a," * 100 + "]," + "*a," * 98 + "]", "[&a [" + "a," * 100 + "]," + "*a," * 98 + "a]"),
    ]:
        assert load_yaml(within, "a recipe")
        with pytest.raises(UsageError, match="a recipe, line 1: this is past the limit"):
            load_yaml(past, "a recipe")
    assert MOST_VALUES == 1 + 99 * 101


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"[]{},'\"#?|>-\t", "a", "1", ": ", "\n", " ", "&a ", "*a", "<<", "!!int ", "!!map "]))
)
def test_any_text_is_yaml_of_plain_values_or_gets_a_message_with_its_line(pieces):
    try:
        json.dumps(load_yaml("".join(pieces), "a recipe"))
    except UsageError as error:
        assert str(error).startswith("a recipe, line ")
