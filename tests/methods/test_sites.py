import pytest
import torch
import transformers
from torch import nn

from hfplugins.errors import UsageError
from hfplugins.lm.activations import find_sites

from .. import tiny

FIRST_SITES = {
    "llama": "model.layers.0.self_attn.o_proj",
    "opt": "model.decoder.layers.0.self_attn.out_proj",
    "gpt2": "transformer.h.0.attn.c_proj",
    "bert": "bert.encoder.layer.0.attention.output.dense",
    "t5": "encoder.block.0.layer.0.SelfAttention.o",
}
OTHER_ARCHITECTURES = [
    "bloom", "codegen", "deberta-v2", "deepseek_v3", "distilbert", "falcon", "gemma3_text", "gpt_neo", "gpt_neox",
    "gpt_oss", "gptj", "modernbert", "mpt", "olmo2", "phi", "phi3", "qwen2_moe", "roberta", "starcoder2", "vit",
]  # fmt: skip


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", FIRST_SITES)
def test_sites_are_the_output_projections_of_self_attention(family, lora):
    sites = find_sites(tiny.model(family, lora=lora), None)
    assert next(iter(sites)) == FIRST_SITES[family]
    assert len(sites) == (4 if family == "t5" else 2)
    assert all(hasattr(site, "lora_A") == lora for site in sites.values())  # the adapter's part is included


@pytest.mark.parametrize("model_type", OTHER_ARCHITECTURES)
def test_each_layer_has_one_site(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    assert len(find_sites(model, None)) == config.num_hidden_layers


@pytest.mark.parametrize(("model_type", "count"), [("bart", 4), ("gpt2", 2), ("bert", 2)])
def test_cross_attention_is_left_alone(model_type, count):
    layers = {"num_hidden_layers": 2, "decoder_layers": 2, "add_cross_attention": True, "is_decoder": True}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **layers))
    assert len(find_sites(model, None)) == count


def test_pytorchs_own_attention_is_a_site_as_a_whole():
    assert list(find_sites(nn.TransformerDecoderLayer(8, 2), None)) == ["self_attn"]


def test_a_model_without_attention_is_refused():
    with pytest.raises(UsageError, match=r"no self-attention.*`target_modules`"):
        find_sites(nn.Sequential(nn.Linear(2, 2)), None)


@pytest.mark.parametrize("targets", [["mlp"], r".*\.mlp"])
def test_target_modules_are_name_endings_or_a_regular_expression(targets):
    assert list(find_sites(tiny.model(lora=True), targets)) == ["model.layers.0.mlp", "model.layers.1.mlp"]


def test_targets_that_match_nothing_are_refused_with_names_that_would():
    with pytest.raises(UsageError, match=r"matches no module.*o_proj"):
        find_sites(tiny.model(), ["proj"])


def test_one_target_that_matches_nothing_is_reported(caplog):
    assert len(find_sites(tiny.model(), ["o_proj", "out_proj"])) == 2
    assert "match no module: out_proj" in caplog.text


def test_a_vision_tower_beside_a_language_model_is_left_alone():
    config = transformers.AutoConfig.for_model("llava")
    with torch.device("meta"):
        sites = find_sites(transformers.AutoModel.from_config(config), None)
    assert len(sites) == config.text_config.num_hidden_layers
