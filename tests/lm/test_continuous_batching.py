import random

import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model

from hfplugins.lm import decoding, prefix_store
from hfplugins.lm.adapters import merged_if_exact
from hfplugins.lm.batching import PACKABLE
from hfplugins.lm.continuous_batching import generate_each
from hfplugins.lm.generation import generate
from hfplugins.lm.logprobs import continuation_logits, shared_logits
from tests import tiny

STOPS = list(range(2, 261, 12))  # so that rows end at many lengths


def prompts():
    rng = random.Random(0)
    rows = [[5, 6, 7] * rng.randrange(3) + rng.choices(range(5, 40), k=rng.randint(1, 20)) for _ in range(21)]
    return [*rows, rows[0], rows[1][:-1] or [9]]  # one twice, and one that another begins with


def both(model, limits):
    rows, found, tokenizer = prompts(), {}, tiny.tokenizer()
    generate_each(model, tokenizer, rows, limits, found.__setitem__, stops=STOPS, batch_size=4)
    alone = [generate(model, tokenizer, [row], n, eos_token_id=STOPS)[0] for row, n in zip(rows, limits, strict=True)]
    return [found[index] for index in range(len(rows))], alone


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "qwen", "gemma", "moe", "opt", "t5"])
def test_the_replies_are_those_of_generate_on_each_prompt_alone(family, monkeypatch):
    monkeypatch.setattr(prefix_store, "_TREE_TOKENS", 40)
    monkeypatch.setattr(decoding, "_GROWTH", 2)
    found, alone = both(tiny.model(family, lora=family == "llama"), [1, 9, 16] * 7 + [12, 12])
    assert found == alone and len({len(reply.tokens) for reply in found}) > 2


@pytest.mark.parametrize("kind", sorted(PACKABLE - {"llama", "mistral", "gpt2", "qwen3", "gemma2", "mixtral"}))
def test_every_other_packable_model_too(kind, monkeypatch):
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if "moe" in kind else {}
    window = {"sliding_window": 6} if kind == "gemma3_text" else {}
    monkeypatch.setitem(tiny._FAMILIES, kind, (kind, tiny._CAUSAL, tiny._DECODER | experts | window, []))
    found, alone = both(tiny.model(kind), [8] * 23)
    assert found == alone


def test_a_soft_prompt_is_not_left_out():
    model = get_peft_model(tiny.model(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    found = both(model, [6] * 23)[0]
    assert found != both(tiny.model(), [6] * 23)[0]


def test_a_model_that_is_spread_over_devices_gets_no_tensor_of_positions():
    model, kept = tiny.model(), []
    model.hf_device_map = {"model": 0, "lm_head": 1}
    pairs = [(row, [7, 8]) for row in prompts()]
    with model.register_forward_pre_hook(
        lambda _, a, named: kept.append(named.get("logits_to_keep")), with_kwargs=True
    ):
        (found, alone), logits = both(model, [5] * 23), shared_logits(model, pairs)
    assert found == alone and not any(map(torch.is_tensor, kept))
    assert torch.allclose(logits, continuation_logits(model, pairs), atol=1e-5)


def test_long_rows_have_a_smaller_batch_and_so_has_a_full_memory(monkeypatch):
    monkeypatch.setattr(decoding, "_POSITIONS", 20)
    monkeypatch.setattr(decoding, "_GROWTH", 2)
    found, alone = both(model := tiny.model(), [30] * 23)
    assert found == alone

    def cramped(_, args, named):
        if len(named["input_ids"]) > 1:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(cramped, with_kwargs=True)
    assert both(model, [30] * 23)[0] == alone


def test_a_finished_row_takes_no_more_passes():
    model, rows = tiny.model(), []
    model.register_forward_pre_hook(lambda _, args, kwargs: rows.append(kwargs["input_ids"].shape), with_kwargs=True)
    found = {}
    generate_each(model, tiny.tokenizer(), prompts(), [16] * 23, found.__setitem__, stops=STOPS, batch_size=4)
    steps = [size for size, width in rows if width == 1]
    assert sum(steps) == sum(len(reply.tokens) for reply in found.values()) and steps == sorted(steps, reverse=True)
    assert sum(width for _, width in rows if width > 1) < sum(map(len, prompts()))


@pytest.mark.parametrize(
    ("dtype", "options", "merges"),
    [
        (torch.float32, {}, True),
        (torch.bfloat16, {}, False),
        (torch.float32, {"target_modules": ["q_proj", "lm_head"]}, False),
    ],
)
def test_an_adapter_is_merged_only_where_that_changes_nothing(dtype, options, merges):
    model, tokens = tiny.with_lora(tiny.model(tie_word_embeddings=True).to(dtype), **options), torch.tensor([[5, 6, 7]])
    before, after = model(tokens).logits, (merged := merged_if_exact(model))(tokens).logits
    assert (merged is not model) == merges and torch.allclose(before, after, atol=1e-5)
