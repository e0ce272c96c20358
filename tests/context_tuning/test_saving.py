"""The saved adapter under PEFT alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftConfig, PeftModel
from transformers import AutoModelForCausalLM

from hfplugins import UsageError
from tests import tiny
from tests.libraries import loads_adapters

from . import kit
from .kit import QUERIES, gap

CARD = Path(__file__).parents[2] / "docs/methods/context-tuning.md"
(SNIPPET,) = re.findall(r"```python\n(import json.*?)```", CARD.read_text(), re.DOTALL)
AROUND_THE_SNIPPET = """
import json, sys
snippet, rows, *folders = json.load(sys.stdin)
results = []
for folder in folders:
    exec(snippet)
    ids = torch.tensor([query("ox")])
    new = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)[0, ids.size(1):]
    results.append([[predict(row["input"], row["options"]) for row in rows], tokenizer.decode(new, True).strip()])
assert "hfplugins" not in sys.modules
print(json.dumps(results))
"""
STRONG = {"optim": "adamw_torch", "learning_rate": 0.3, "max_answer_tokens": 3}


@loads_adapters
def test_the_cards_snippet_gives_the_trainers_predictions_in_a_fresh_process(tmp_path):
    expected, folders = [], []
    for index, (family, lora, settings) in enumerate(
        [
            ("gpt2", False, {}),
            ("llama", False, {"variant": "prompt", "use_chat_template": True}),
            ("qwen", True, {"input_template": "Q: {input}", "max_example_tokens": 10}),
        ]
    ):
        model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / family, family, initializer_range=0.5))
        if lora:  # the one in use is not the first
            model = tiny.with_lora(model)
            model.add_adapter("other", LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
            model.set_adapter("other")
        built = kit.trainer(tmp_path / str(index), model, **STRONG, **settings)
        built.train()
        built.save_model(_internal_call=True)  # as `push_to_hub` calls it
        assert built.generate(["ox"]) != built.generate(["ox"], baseline="icl")
        expected.append([built.predict(QUERIES).predictions, *built.generate(["ox"])])
        folders.append(built.args.output_dir)
    given = json.dumps([SNIPPET, QUERIES, *map(str, folders)])
    done = subprocess.run([sys.executable, "-E", "-c", AROUND_THE_SNIPPET], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


def loaded(folder):
    """The card's snippet, whose last line checks the loss."""
    exec(SNIPPET, namespace := {"folder": str(folder)})
    return namespace


def trained_in_memory(model):
    model.lm_head.weight.data[-1] += 1
    return model


def resized(model):
    model.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    return model


CHANGES = {
    "merged": lambda model: tiny.with_lora(model).merge_and_unload(),
    "trained": trained_in_memory,
    "resized": resized,
    "merged, under another adapter": lambda model: tiny.with_lora(tiny.with_lora(model).merge_and_unload(), seed=1),
    "pissa": lambda model: tiny.with_lora(model, init_lora_weights="pissa"),
    "lora": tiny.with_lora,
}


@pytest.mark.parametrize(
    "change", [*list(CHANGES)[:3], *(pytest.param(name, marks=loads_adapters) for name in list(CHANGES)[3:])]
)
def test_a_base_that_was_changed_in_memory_is_saved_and_found_after_a_move(change, tmp_path):
    model = CHANGES[change](AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "model")))
    kit.trainer(tmp_path / "out", model).save_model()
    ids = torch.tensor([kit.encode("ox")])
    named = PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path
    assert gap(AutoModelForCausalLM.from_pretrained(named)(ids).logits, model(ids).logits) < 1e-5
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert gap(loaded(moved)["base"](ids).logits, model(ids).logits) < 1e-5
    assert (moved / "base/model.safetensors").exists() == (change != "lora")


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("llama", "bfloat16"), ("moe", "float32")])
def test_a_base_that_equals_its_files_is_only_named(family, dtype, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "model", family), dtype=dtype)
    kit.trainer(tmp_path / "out", model).save_model()
    assert not (tmp_path / "out/base").exists()


def test_the_models_own_folder_is_not_overwritten(tmp_path):
    model = trained_in_memory(AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base")))
    with pytest.raises(UsageError, match="would overwrite the model"):
        kit.trainer(tmp_path, model).save_model()


def test_the_snippet_notices_a_base_that_has_changed_since(tmp_path):
    kit.trainer(tmp_path / "out", str(tiny.save_model(tmp_path / "model"))).save_model()
    tiny.save_model(tmp_path / "model", seed=1)
    with pytest.raises(AssertionError, match="Another base model"):
        loaded(tmp_path / "out")


def test_the_saved_format_holds_no_demonstration(tmp_path):
    records = []
    for text in ("the first secret", "some other words"):
        kit.trainer(tmp_path, demos=[row | {"input": text} for row in kit.DEMOS]).save_model()
        records.append(json.loads((tmp_path / "context_tuning.json").read_text()))
        del records[-1]["check"]["loss"], records[-1]["check"]["tolerance"]
    assert records[0] == records[1]


def test_a_context_that_is_not_finite_is_not_saved(tmp_path):
    built = kit.trainer(tmp_path)
    built.model.prompt_encoder["default"].embedding.weight.data[0, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        built.save_model()
    assert not (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("length", [7, 8, 9, 20])
@pytest.mark.parametrize("family", ["gemma", "mistral"])
def test_a_context_near_the_window_matches_an_uncached_pass_also_when_loaded(family, length, tmp_path, caplog):
    demos = [{"input": "a", "output": "b"}, {"input": "c" * (length - 6), "output": "d"}]
    model, context = tiny.model(family, sliding_window=8), kit.context_of(demos)
    built = kit.trainer(tmp_path, model, demos)
    assert (len(context), "sliding-window layers see the last 8" in caplog.text) == (length, length >= 8)
    expected = kit.plain_losses(model, context + kit.encode(" "), QUERIES[:2])
    assert gap(built.option_losses(QUERIES[:2]), expected) < 1e-5
    built.save_model()
    adapted = PeftModel.from_pretrained(tiny.model(family, sliding_window=8), tmp_path)
    ids = torch.tensor([kit.encode(" a longer query")])
    logits = adapted(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert gap(logits, model(torch.cat([torch.tensor([context]), ids], 1)).logits[:, length:]) < 1e-5


def test_a_push_must_say_who_may_see_the_demonstrations(tmp_path, hub):
    with pytest.raises(UsageError, match="hub_private_repo"):
        kit.trainer(tmp_path, push_to_hub=True)
    built = kit.trainer(tmp_path)
    built.train()
    with pytest.raises(UsageError, match="hub_private_repo"):
        built.push_to_hub()
    assert hub.commits == []
    (tmp_path / "predictions.json").write_text("{}")
    built.push_to_hub(private=True)
    assert "adapter_model.safetensors" in hub.files and "predictions.json" not in hub.files
    assert hub.is_private is True and built.args.hub_private_repo is None
