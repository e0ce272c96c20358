import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model
from peft.tuners.lora.config import KasaConfig

from hfplugins.core.adapters import loses_base, rewrites_base
from tests import tiny

TOKENS = torch.arange(5, 15)[None]
INITS = [True, False, "gaussian", "orthogonal", "mica", "nora", "pissa", "pissa_niter_2", "olora", "OLoRA"]
CONFIGS = {
    **{str(init): (LoraConfig, {"r": 2, "init_lora_weights": init}) for init in INITS},
    "dora": (LoraConfig, {"r": 2, "use_dora": True}),
    "biases": (LoraConfig, {"r": 2, "bias": "all"}),
    "kasa": (LoraConfig, {"r": 2, "kasa_config": KasaConfig()}),
    "more layers": (LoraConfig, {"r": 2, "layer_replication": [(0, 2), (1, 2)]}),
    "ia3": (IA3Config, {"feedforward_modules": []}),
    "loha": (LoHaConfig, {"r": 2}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "settings"), CONFIGS.values(), ids=CONFIGS)
@torch.no_grad()
def test_an_adapter_rewrites_its_base_if_switching_it_off_gives_other_logits(kind, settings):
    original, config = tiny.model()(TOKENS).logits, kind(target_modules=["q_proj", "up_proj"], **settings)
    model = get_peft_model(tiny.model(), config).eval()

    def is_original():
        return torch.allclose(model(TOKENS, use_cache=False).logits, original, atol=1e-5)

    starts_as_original = is_original()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.add_(0.1)
    with model.disable_adapter():
        assert rewrites_base(model) == rewrites_base(config) == (not is_original())
    assert loses_base(config) == (rewrites_base(config) and not starts_as_original)


@pytest.mark.parametrize("init", ["corda", "astra", "lora_ga", "loftq", "not invented yet"])
def test_initialisations_that_need_data_and_unknown_ones_count_as_rewriting(init):
    config = LoraConfig()
    config.init_lora_weights = init
    assert rewrites_base(config)


def test_a_model_without_an_adapter_is_not_rewritten():
    assert not rewrites_base(tiny.model())
