"""Adapters on a base that real bitsandbytes has quantised."""

import pytest
import torch
from accelerate.utils import send_to_device
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hfplugins import (
    AnchorCallback,
    BoosterCallback,
    ConstrainedSFTCallback,
    EWCCallback,
    LisaCallback,
    RetainCallback,
    VaccineCallback,
)

from . import tiny
from .training import trained, trainer

SIDE = tiny.token_rows(6, seed=1)


def logit_spread(model):
    return -model(**send_to_device(tiny.collate(SIDE), model.device)).logits.std()


PLUGINS = {
    "retain": lambda: RetainCallback(strength=10, max_new_tokens=4),
    "vaccine": lambda: VaccineCallback(),
    "lisa": lambda: LisaCallback(SIDE, rho=5, alignment_steps=1, finetune_steps=2),
    "ewc": lambda: EWCCallback(SIDE, strength=100),
    "booster": lambda: BoosterCallback(SIDE),
    "constrained_sft": lambda: ConstrainedSFTCallback(),
    "anchor": lambda: AnchorCallback(logit_spread, every=2, threshold=0),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), hidden_size=64, intermediate_size=128, head_dim=32)


def twins(folder):
    """A model in 4 bits, and one that has the same values in fp32."""
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=tiny.DEVICE.type)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    layers = {name: layer for name, layer in packed.named_modules() if isinstance(layer, Linear4bit)}
    assert len(layers) == 14
    for name, layer in layers.items():
        layer.support_avx512bf16_for_cpu = True  # as on a CPU where a pass in eval mode would repack it
        weight = plain.get_submodule(name).weight
        weight.data = dequantize_4bit(layer.weight.data, layer.weight.quant_state).reshape(weight.shape).float().cpu()
    return tiny.with_lora(packed), tiny.with_lora(plain)


def frozen(model):
    return [parameter.data.clone() for parameter in model.parameters() if not parameter.requires_grad]


@pytest.mark.parametrize("name", PLUGINS)
def test_a_4_bit_base_trains_as_its_values_in_fp32_do_and_is_not_written(tmp_path, folder, name):
    packed, plain = twins(folder)
    before = frozen(packed)
    ours, expected = (trained(trainer(tmp_path, PLUGINS[name](), model=model)) for model in (packed, plain))
    stock = trained(trainer(tmp_path, model=twins(folder)[1]))
    assert (ours - expected).abs().max() < 1e-6 < 1e-4 < (stock - expected).abs().max()
    assert all(map(torch.equal, frozen(packed), before))
