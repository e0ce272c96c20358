"""The real Unsloth beside stock TRL, each in a process of its own. Only on a GPU does it use its own kernels."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

from .commands import execute

# On a GPU, Unsloth has hand-written passes for Llama and Qwen3, and compiles OLMo 2.
ON_A_GPU = ["llama-bf16", "llama-4bit", "qwen3-bf16", "olmo2-bf16"] * torch.cuda.is_available()
SETUPS = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ["llama-fp32", *ON_A_GPU]]
TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "4bit": 0.1}  # as a share of a method's effect on the weights
METHODS = ["retain", "lisa", "ewc", "vaccine", "booster", "constrained_sft"]


def save_model(folder, family):
    """Its kernels need wider layers than the other tests' models have."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes, **tokens, eos_token_id=tiny.EOS, initializer_range=0.08)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "rows.json").write_text(json.dumps([tiny.chat_rows(24), tiny.chat_rows(8, seed=1)]))


def run(folder, way, precision):
    """Stock TRL runs in this environment, since the release that Unsloth pins needs a GPU for its loss."""
    (own := folder / way).mkdir()
    python = "python" if way == "unsloth" else sys.executable
    script = Path(__file__).with_name("unsloth_runs.py")
    result = execute("unsloth", [python, script, way, folder / "model", precision, "out"], own)
    assert result.returncode == 0, result.stdout[-6000:]
    return Runs(json.loads((own / "out/results.json").read_text()))


class Runs(dict):
    def __getitem__(self, case):
        result = super().__getitem__(case)
        assert "error" not in result, result["error"]
        return result

    def weights(self, case):
        return torch.tensor(self[case]["weights"])

    def effect(self, case):
        return self.weights(case) - self.weights("plain")


@pytest.fixture(scope="module", params=SETUPS)
def runs(request, tmp_path_factory):
    family, precision = request.param.split("-")
    save_model((folder := tmp_path_factory.mktemp(family)) / "model", family)
    with ThreadPoolExecutor() as pool:
        return *pool.map(lambda way: run(folder, way, precision), ("unsloth", "stock")), TOLERANCES[precision]


def test_at_the_neutral_setting_the_weights_are_unsloths_own(runs):
    assert not runs[0].effect("neutral").any()


@pytest.mark.parametrize("case", [*METHODS, "together"])
def test_a_method_has_the_effect_that_it_has_without_unsloth(runs, case):
    unsloth, stock, tolerance = runs
    assert (unsloth.effect(case) - stock.effect(case)).norm() < tolerance * stock.effect(case).norm()
    assert unsloth[case]["modes"] == unsloth["plain"]["modes"]


def test_compare_reads_what_it_saved(runs):
    assert runs[0]["compare"] == runs[1]["compare"]


def test_a_resume_is_exact(runs):
    assert torch.equal(runs[0].weights("resumed"), runs[0].weights("together"))
