"""A packed row that reads its prefix in place equals each pair alone on a cache, and does less work."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from hfplugins.compat import CACHE
from hfplugins.lm import prefix_attention, prefix_cache, split_attention
from hfplugins.lm.batching import PACKABLE
from tests import tiny
from tests.tiny import DEVICE

CONTEXT = list(range(5, 28))
PAIRS = [([5, *range(9 + i, 9 + i + read)], list(range(40 + i, 40 + i + wanted))) for i, (read, wanted) in
         enumerate([(3, 1), (17, 4), (0, 9), (8, 2), (11, 3)])]  # fmt: skip
KEPT = torch.rand(len(PAIRS), len(CONTEXT), generator=torch.Generator().manual_seed(0)) > 0.3
KEPT[3] = False
MIXED = {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"], "use_sliding_window": True}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(prefix_attention, "_BLOCK_QUERIES", 8)


def build(model_type, attention="sdpa", **config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 16, "num_experts": 8}
    sizes |= {"vocab_size": tiny.VOCABULARY, "pad_token_id": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | config)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(DEVICE).eval().requires_grad_(False)


def prefix_of(model):
    layers = prefix_cache.prefix_of(model, prefix_cache.embed(model, CONTEXT))
    return [tuple(half.clone().requires_grad_() for half in layer) for layer in layers]


def alone(model, prefix, pairs, kept):
    """The model builds every mask itself."""
    parts = []
    for (read, wanted), seen in zip(pairs, kept, strict=True):
        tokens = torch.tensor([read + wanted[:-1]], device=DEVICE)
        mask = torch.cat([seen[None].to(DEVICE), torch.ones_like(tokens)], 1)
        parts.append(model(tokens, attention_mask=mask, **{CACHE: DynamicCache(prefix)}).logits[0, -len(wanted) :])
    return torch.cat(parts)


def assert_as_alone(model, pairs=PAIRS, kept=KEPT, tolerance=1e-4):
    prefix, results = prefix_of(model), []
    every = torch.ones(len(pairs), len(CONTEXT), dtype=torch.bool) if kept is None else kept
    for logits in (prefix_cache.logits_after(model, prefix, pairs, kept), alone(model, prefix, pairs, every)):
        loss = prefix_cache.token_losses(logits, pairs).mean()
        results.append([logits, *torch.autograd.grad(loss, [half for layer in prefix for half in layer])])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("model_type", sorted(PACKABLE - {"gemma2"}))  # which is eager, below
def test_each_family_gives_the_logits_and_gradients_of_pairs_alone(model_type):
    model = build(model_type)
    assert prefix_attention.fits(model, prefix_of(model)) == (DEVICE.type == "cpu")
    assert_as_alone(model)
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("mistral", {"sliding_window": 7}),
        ("qwen3", MIXED | {"sliding_window": 12}),
        ("gemma3_text", MIXED | {"sliding_window": 12}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"num_hidden_layers": 1}),
    ],
)
@pytest.mark.parametrize("kept", [KEPT, None], ids=["apart", "as_a_tree"])
def test_windows_scales_and_shared_beginnings(model_type, config, kept):
    assert_as_alone(build(model_type, **config), kept=kept)


@pytest.mark.parametrize("stack", [1, 2, 4])
def test_heads_that_share_keys_may_be_stacked_in_any_way(stack, monkeypatch):
    monkeypatch.setattr(prefix_attention, "stack_size", lambda *_: stack)  # which depends on the machine
    assert_as_alone(build("llama", num_attention_heads=8))


def test_a_row_of_one_token():
    assert_as_alone(build("llama"), [([5], [6])], KEPT[:1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast(dtype):
    model = build("llama", initializer_range=0.05)
    with torch.autocast(DEVICE.type, dtype):
        assert prefix_attention.fits(model, prefix_of(model)) == (DEVICE.type == "cpu")
        assert_as_alone(model, tolerance=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("gemma2", {"attn_logit_softcapping": 0.1}), ("gpt_oss", {"num_local_experts": 4, "sliding_window": 12})],
)
def test_capped_scores_and_sinks_are_left_to_the_models_own_attention(model_type, config):
    assert_as_alone(build(model_type, "eager", **config))


def test_a_device_without_the_kernels_is_not_supported():
    assert not split_attention.is_supported(torch.device("meta"), torch.float32, 8)


class Scores(TorchDispatchMode):
    """Counts the pairs of a query and a key that the attention kernels are given."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "scaled_dot_product" in function.__name__:
            self.count += args[0].shape[:3].numel() * args[1].size(2)
        return function(*args, **kwargs or {})


def test_tokens_skip_other_pairs_and_the_last_layer_runs_at_the_labels():
    model, pairs, rows = (
        build("llama").cpu(),
        [(list(range(5, 12)), [6, 7])] * 5,
        [],
    )  # 8 tokens each, 2 of which predict
    prefix = prefix_of(model)
    assert prefix_attention.fits(model, prefix)
    for module in (*(layer.mlp.up_proj for layer in model.model.layers), model.lm_head):
        module.register_forward_pre_hook(lambda _, args: rows.append(args[0].size(1)))
    with Scores() as scores:
        prefix_cache.logits_after(model, prefix, pairs, KEPT)
    assert rows == [40, 40, 10, 10]
    assert scores.count == 4 * (2 * 40 * (len(CONTEXT) + 8) + 10 * len(CONTEXT) + 8 * 32 + 2 * 8)
