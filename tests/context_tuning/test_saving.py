"""The saved adapter under PEFT alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from tests import tiny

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
    done = subprocess.run([sys.executable, "-c", AROUND_THE_SNIPPET], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


def test_the_snippet_notices_a_base_that_was_changed_in_memory(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    kit.trainer(tmp_path / "out", tiny.with_lora(model).merge_and_unload()).save_model()
    with pytest.raises(AssertionError, match="Another base model"):
        exec(SNIPPET, {"folder": str(tmp_path / "out")})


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
    loaded = PeftModel.from_pretrained(tiny.model(family, sliding_window=8), tmp_path)
    ids = torch.tensor([kit.encode(" a longer query")])
    logits = loaded(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
    assert gap(logits, model(torch.cat([torch.tensor([context]), ids], 1)).logits[:, length:]) < 1e-5
