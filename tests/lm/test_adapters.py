import math

import pytest
import torch
from datasets import Dataset
from peft import IA3Config, LoHaConfig, LoraConfig, get_peft_model
from peft.tuners.lora import config as lora
from trl import DPOConfig, DPOTrainer

from hfplugins import AnchorCallback, UsageError
from hfplugins.lm.adapters import loses_base, rewrites_base
from tests import tiny
from tests.libraries import has

TOKENS = torch.arange(5, 15)[None]
INITS = [True, False, "gaussian", "orthogonal", "pissa", "pissa_niter_2", "olora", "OLoRA"]
CONFIGS = {
    **{str(init): (LoraConfig, {"r": 2, "init_lora_weights": init}) for init in INITS},
    "dora": (LoraConfig, {"r": 2, "use_dora": True}),
    "biases": (LoraConfig, {"r": 2, "bias": "all"}),
    "more layers": (LoraConfig, {"r": 2, "layer_replication": [(0, 2), (1, 2)]}),
    "ia3": (IA3Config, {"feedforward_modules": []}),
    "loha": (LoHaConfig, {"r": 2}),
}
if has(peft="0.22"):
    CONFIGS |= {init: (LoraConfig, {"r": 2, "init_lora_weights": init}) for init in ("mica", "nora")}
    CONFIGS["kasa"] = LoraConfig, {"r": 2, "kasa_config": lora.KasaConfig()}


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


def anchored_dpo(folder, model, **keywords):
    anchor, rows = AnchorCallback(lambda model: 0.0, every=1, update_reference=True), tiny.preference_rows(2)
    keywords |= {"train_dataset": Dataset.from_list(rows), "processing_class": tiny.tokenizer(), "callbacks": [anchor]}
    return DPOTrainer(model, args=tiny.arguments(folder, DPOConfig, max_steps=1), **keywords)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_anchored_reference_of_dpo_starts_as_the_policy_or_is_refused(tmp_path):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights="pissa")
    loss = anchored_dpo(tmp_path, tiny.model(), peft_config=config).train().training_loss
    assert loss == pytest.approx(math.log(2), abs=1e-5)
    built = anchored_dpo(tmp_path, get_peft_model(tiny.model(), config))
    if has(trl="0.29"):
        with pytest.raises(UsageError, match="damaged the weights under it"):
            built.train()
    else:  # it adds no second adapter
        assert built.train().training_loss == pytest.approx(math.log(2), abs=1e-5)
