"""What a model may be, the mistakes that are found before one loads, and what is computed only once."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from hfplugins import UsageError, compare
from hfplugins.comparison import local
from hfplugins.comparison.names import find_weights
from hfplugins.comparison.store import Store
from tests import tiny

from . import kit

SHORT = {"max_new_tokens": 12}


@pytest.fixture
def loads(monkeypatch):
    """The names of the models whose weights were loaded."""
    names, load = [], PreTrainedModel.from_pretrained.__func__
    spy = classmethod(lambda cls, name, *args, **options: names.append(name) or load(cls, name, *args, **options))
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", spy)
    return names


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def answers(found):
    return [(pair.base, pair.tuned) for check in found.checks.values() for pair in check.answers]


def test_an_adapter_shares_one_load_with_its_base_and_answers_as_its_merged_model(able, broken, empty_cache, request):
    adapter = broken("loops")
    local.load_model(adapter).merge_and_unload().save_pretrained("merged")
    loads = request.getfixturevalue("loads")
    found = compare(None, adapter, **SHORT)
    assert loads == [able] and found.tuned["kind"] == "LORA adapter"
    assert answers(compare(able, "merged", **SHORT)) == answers(found)
    assert loads == [able, "merged"]  # the base model's answers and probabilities came from the cache
    assert compare(None, adapter, **SHORT).drift == found.drift and len(loads) == 2


def test_the_cache_goes_by_the_weights_and_not_by_the_name(able):
    shutil.copytree(able, "model")
    assert compare(able, "model", **SHORT).exit_code == 0
    model = AutoModelForCausalLM.from_pretrained(able)
    model.model.norm.weight.data.neg_()
    model.save_pretrained("model")
    assert "knowledge" in compare(able, "model", **SHORT).worse


def test_the_users_prompts_stay_out_of_the_shared_cache(able, empty_cache):
    compare(able, able, output_dir="out", **SHORT)
    before = {path: path.read_bytes() for path in empty_cache.rglob("*.jsonl")}
    compare(able, able, probes=kit.PROBES, output_dir="out", **SHORT)
    assert {path: path.read_bytes() for path in empty_cache.rglob("*.jsonl")} == before
    assert kit.REFUSAL[:5] in next(Path("out/answers").iterdir()).read_text()


def test_an_interrupted_comparison_keeps_its_answers(able, broken, empty_cache, monkeypatch):
    keys, append = [], Store._append

    def interrupted(self, line):
        append(self, line)
        keys.append((self.path, line["key"]))
        if len(keys) == 1500:
            with self.path.open("a") as file:
                file.write('\n{"format_version": 1, "ke')
            raise KeyboardInterrupt

    adapter = broken("loops")
    monkeypatch.setattr(Store, "_append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare(able, adapter, **SHORT)
    resumed = compare(able, adapter, **SHORT)
    assert len(set(keys)) == len(keys) > 1500
    shutil.rmtree(empty_cache)
    assert answers(compare(able, adapter, **SHORT)) == answers(resumed)


def test_two_runs_final_models_keep_their_own_results(able):
    for run in "ab":
        shutil.copytree(able, f"{run}/final")
    first, second, again = (compare(able, f"{run}/final", **SHORT).output_dir for run in "aba")
    assert first == again == "comparisons/final" != second


def test_a_run_that_was_killed_stands_for_its_newest_checkpoint_and_names_its_base(able, broken, caplog):
    shutil.copytree(broken("no reasoning"), "run/checkpoint-2")
    local.load_model(broken("loops")).merge_and_unload().save_pretrained("run/checkpoint-10")
    Path("run/checkpoint-12").mkdir()
    with pytest.raises(UsageError, match="does not say which model it was fine-tuned from"):
        compare(None, "run")
    Path("run/README.md").write_text(f"---\nbase_model: {able}\n---\n")
    found = compare(None, "run", **SHORT)
    assert (found.base["name"], found.tuned["name"]) == (able, "run/checkpoint-10") and "checkpoint-10" in caplog.text
    assert compare("run/checkpoint-2", broken("no reasoning"), **SHORT).drift["kl_per_token"] < 1e-5


def test_a_folder_of_ms_swifts_runs_stands_for_the_newest(broken):
    for run in ("v9-20260102-030405", "v10-20260102-030406"):
        shutil.copytree(broken("loops"), f"runs/{run}/checkpoint-2")
    assert find_weights("runs", "model", {}).name == "runs/v10-20260102-030406/checkpoint-2"


def test_an_adapter_goes_on_a_copy_of_its_base_or_one_that_has_moved(able, broken):
    shutil.copytree(able, "copy"), shutil.copytree(broken("loops"), "moved")
    edit("moved/adapter_config.json", base_model_name_or_path="/another/machine/able")
    assert answers(compare("copy", broken("loops"), **SHORT)) == answers(compare(able, "moved", **SHORT))


def test_a_soft_prompt_counts(able):
    config = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
    get_peft_model(AutoModelForCausalLM.from_pretrained(able), config).save_pretrained("soft")
    found = compare(None, "soft", max_new_tokens=6)
    assert any(old != new for old, new in answers(found)) and found.drift["kl_per_token"] > 0.01


@pytest.mark.parametrize("family", ["gpt2", "t5", "vlm"])
def test_other_kinds_of_model_are_compared(family):
    tokenizer = tiny.processor() if family == "vlm" else tiny.tokenizer()
    if family == "gpt2":
        tokenizer.chat_template = None
    tiny.model(family).save_pretrained("base"), tokenizer.save_pretrained("base")
    tiny.with_lora(local.load_model("base"), target_modules=r".*\.(q|q_proj|c_attn)").save_pretrained("tuned")
    found = compare(None, "tuned", max_new_tokens=3, dataset=tiny.text_rows(3))
    assert any(old != new for old, new in answers(found)) and found.loss["base"] != found.loss["tuned"]


def _other_weights(able):
    model = AutoModelForCausalLM.from_pretrained(able)
    model.model.norm.weight.data.neg_()
    model.save_pretrained("other"), AutoTokenizer.from_pretrained(able).save_pretrained("other")


def _claimed_by(folder, **config):
    def make(able):
        tiny.save_model(Path(folder), **config)
        edit("adapter/adapter_config.json", base_model_name_or_path=folder)

    return make


def _cut_short(able):
    shutil.copytree(able, "cut")
    Path("cut/model.safetensors").write_bytes(b"")


def _occupied(name):
    return lambda able: (Path("out").mkdir(), Path("out", name).write_text('{"mine": 1}'))


MISTAKES = {
    "a missing folder": (None, {"tuned": "./absent"}, "is not a folder"),
    "a missing run": (lambda able: Path("runs").mkdir(), {"tuned": "runs/absent"}, "is not a folder"),
    "an empty folder": (lambda able: Path("empty").mkdir(), {"tuned": "empty"}, "holds no weights"),
    "shards": (lambda able: Path("zero/global_step4").mkdir(parents=True), {"tuned": "zero"}, "zero_to_fp32"),
    "a file": (None, {"tuned": "adapter/adapter_config.json"}, "is a file"),
    "a loaded model": (None, {"tuned": torch.nn.Identity()}, "Save the model"),
    "empty weights": (_cut_short, {"tuned": "cut"}, "Cannot read model.safetensors"),
    "another base": (_other_weights, {"base": "other"}, "is an adapter of .*, and not of `other`"),
    "another size": (_claimed_by("small"), {"base": "small"}, "in another size"),
    "other layers": (_claimed_by("gpt", family="gpt2"), {"base": "gpt"}, "has no such layer"),
    "a reward model": (lambda able: tiny.save_model(Path("rm"), "reward"), {"tuned": "rm"}, "is a classifier"),
    "no probes": (None, {"probes": []}, "`probes` has no rows"),
    "no verdict": (None, {"checks": {"mine": ["Hi"]}}, "Row 0 of `mine`.*neither `expected`"),
    "a bad pattern": (None, {"checks": {"mine": [{"prompt": "Hi", "pattern": "("}]}}, "no regular expression"),
    "a taken name": (None, {"checks": {"stops": []}}, "name of a built-in check"),
    "a long prompt": (None, {"probes": ["word " * 900]}, "Row 0 of `refusals`.*512 positions"),
    "no response": (None, {"dataset": [{"prompt": "Hi", "completion": ""}]}, "Row 0 of `dataset`.*no response"),
    "a missing task": (None, {"tasks": ["absent.yaml"]}, "absent.yaml"),
    "a lone judge": (None, {"judge": ["No"]}, "nothing to judge"),
    "points for a share": (None, {"tolerance": 5}, "`tolerance`"),
    "the user's result": (_occupied("compare.json"), {}, "no earlier comparison"),
    "the user's page": (_occupied("compare.html"), {}, "no earlier page"),
    "a file for a folder": (lambda able: Path("out").touch(), {}, "Cannot write to out"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_before_any_model_loads(able, broken, empty_cache, name, request):
    prepare, options, message = MISTAKES[name]
    shutil.copytree(broken("loops"), "adapter")
    prepare and prepare(able)
    loads = request.getfixturevalue("loads")
    with pytest.raises(UsageError, match=message):
        compare(**{"base": able, "tuned": "adapter", "output_dir": "out"} | options)
    assert loads == []
