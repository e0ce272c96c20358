"""The shortcuts of a step: they save the work that they claim to, and leave the update as it is."""

import copy
import random

import pytest
import torch
from peft import IA3Config, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from hfplugins.lm.batching import PACKABLE
from hfplugins.lm.last_layer import last_layer_at
from hfplugins.ppo.samples import _Grid
from tests import tiny

from . import kit
from .oracle import Oracle

pytestmark = pytest.mark.filterwarnings("ignore:The KL estimate")
ONE_PASS = {"batch_size": 8, "mini_batch_size": 8, "ppo_epochs": 1}


def input_shapes(module):
    shapes = []
    module.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    return shapes


class Products(TorchDispatchMode):
    """Keeps the rows of each product with a weight, by the weight's address, and counts new tensors of one size."""

    def __init__(self, table_size=None):
        super().__init__()
        self.rows, self.tables, self._table_size = {}, 0, table_size

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.rows.setdefault(args[-1].data_ptr(), len(args[-2]))
        if isinstance(result, torch.Tensor) and not result.is_sparse and result.numel() == self._table_size:
            is_view = isinstance(args[0], torch.Tensor) and args[0].data_ptr() == result.data_ptr()
            self.tables += not is_view
        return result


@pytest.mark.parametrize("model_type", sorted(PACKABLE))
@pytest.mark.parametrize("attention", [None, "eager"], ids=["default", "eager"])
def test_every_packable_family_takes_the_shortcuts_and_matches_the_plain_loop(model_type, attention):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "intermediate_size": 32, "moe_intermediate_size": 16, "num_experts": 8}
    sizes |= {"vocab_size": 40, "pad_token_id": 7, "sliding_window": 6, "initializer_range": 0.2}
    config = AutoConfig.for_model(model_type, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model, batch = kit.policy(base=base), kit.samples(count=8)
    twin, reference = copy.deepcopy(model), copy.deepcopy(model)
    built = kit.trainer(model, sgd=True, **ONE_PASS | {"ppo_epochs": 2})
    shapes = input_shapes(base.get_input_embeddings())
    with Products() as products:
        built.step(**batch)
    Oracle(twin, reference, built.config).step([batch])
    assert (kit.weights(model) - kit.weights(twin)).abs().max() < 2e-6
    assert (kit.weights(model) - kit.weights(reference)).abs().max() > 1e-3

    assert 1 < shapes[0][0] < 8
    last = [p for name, p in base.named_parameters() if ".1." in name and p.data_ptr() in products.rows]
    in_full = sum(products.rows[p.data_ptr()] > sum(map(len, batch["responses"])) for p in last)
    assert in_full == (1 if model_type in ("gpt2", "gpt_neox", "phi3") else 2) < len(last)  # what gives keys and values


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_query_that_all_samples_share_is_computed_once_and_the_update_stays(family):
    model, batch = kit.policy(base=(base := tiny.model(family))), kit.samples(count=8)
    batch["queries"] = [torch.arange(5, 35)] * 8
    batch["responses"][1] = batch["responses"][0]
    twin, reference = copy.deepcopy(model), copy.deepcopy(model)
    built = kit.trainer(model, sgd=True, **ONE_PASS | {"ppo_epochs": 2})
    shapes = input_shapes(base.get_input_embeddings())
    built.step(**batch)
    Oracle(twin, reference, built.config).step([batch])
    assert (kit.weights(model) - kit.weights(twin)).abs().max() < 2e-6
    assert (kit.weights(model) - kit.weights(reference)).abs().max() > 1e-3
    assert max(shape.numel() for shape in shapes) < 30 + sum(map(len, batch["responses"]))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "t5"])
def test_copies_of_a_query_are_answered_as_without_their_shared_cache(family):
    built = kit.trainer(kit.policy(base=(base := tiny.model(family))))
    shapes, found = input_shapes(base.get_input_embeddings()), []
    for options in ({}, {"use_cache": True}):  # which leaves the cache to `generate`
        torch.manual_seed(0)
        responses = built.generate([torch.arange(5, 35)] * 4, do_sample=True, max_new_tokens=5, **options)
        found.append([response.tolist() for response in responses])
    assert found[0] == found[1] and found[0][0] != found[0][1]
    assert family == "t5" or shapes[:2] == [(1, 29), (4, 1)]


@pytest.mark.parametrize(("adapter", "rows"), [("lora", 2), ("ia3", 6)])
def test_the_last_layer_runs_in_full_under_an_adapter_that_is_not_known_to_go_token_by_token(adapter, rows):
    base, tokens, slots = tiny.model(), torch.arange(5, 11).view(2, 3), torch.tensor([4, 2])
    model = tiny.with_lora(base) if adapter == "lora" else get_peft_model(base, IA3Config(init_ia3_weights=False))
    expected, shapes = model(tokens).logits, input_shapes(base.model.layers[-1].mlp.down_proj)
    with last_layer_at(base, slots):
        torch.testing.assert_close(model(tokens).logits.flatten(0, 1)[slots], expected.flatten(0, 1)[slots])
    assert torch.equal(model(tokens).logits, expected)
    assert [shape[:2].numel() for shape in shapes] == [rows, 6]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_first_mini_batch_is_scored_and_trained_by_one_pass(accumulation):
    built = kit.trainer(model := kit.policy(), gradient_accumulation_steps=accumulation)
    passes = input_shapes(model.pretrained_model.lm_head)
    built.step(**kit.samples())
    assert len(passes) == 2 + 2 * 2 - 1  # to score, and in two epochs


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_tied_embedding_gets_one_gradient_of_its_size(precision):
    model = kit.policy("gpt2")
    built = kit.trainer(model, sgd=True, accelerator_kwargs={"mixed_precision": precision}, **ONE_PASS)
    with Products(model.pretrained_model.lm_head.weight.numel()) as products:
        built.step(**kit.samples(count=8))
    casts = 3 if precision == "bf16" else 0  # of policy and reference, and of the gradient
    assert products.tables == 1 + casts
    assert not model.pretrained_model.get_input_embeddings().sparse


def test_backward_builds_no_further_table_of_logits():
    built, batch = kit.trainer(sgd=True, **ONE_PASS), kit.samples(count=8)
    with Products(sum(map(len, batch["responses"])) * tiny.VOCABULARY) as products:
        built.step(**batch)
    assert products.tables == 2 * 2 + 1  # logits and log-softmax of policy and reference, and the entropy's terms


def test_gpt2s_activation_builds_one_tensor_and_is_left_as_it_was():
    model = kit.policy("gpt2", n_inner=37)
    built, batch = kit.trainer(model, sgd=True, **ONE_PASS), kit.samples(count=8)
    with Products(sum(map(len, batch["responses"])) * 37) as products:
        built.step(**batch)
    assert products.tables == 3 * 2  # before and after it: in the reference, in the policy and in backward
    assert not any("forward" in vars(module) for module in model.pretrained_model.modules())


def test_many_short_sequences_get_narrow_rows_with_little_padding():
    lengths = random.Random(0).choices(range(12, 60), k=128)
    grid = _Grid.packed(lengths, hidden_size=768)
    assert grid.shape[1] < 256
    assert grid.shape[0] * grid.shape[1] < 1.05 * sum(lengths)
    assert len(torch.cat(grid.places).unique()) == sum(lengths)
    assert all(own[0] // grid.shape[1] == own[-1] // grid.shape[1] for own in grid.places)
