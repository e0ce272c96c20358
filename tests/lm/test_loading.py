"""One loader for models, adapters and single weights."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from hfplugins.errors import UsageError
from hfplugins.lm.loading import SavedWeights, load_config, load_model
from tests import tiny
from tests.libraries import works_or_names_its_needs

TOKENS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_the_config_chooses_the_kind_of_model(tmp_path, family):
    assert type(load_model(tiny.save_model(tmp_path, family))) is type(tiny.model(family))


@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("trains_tokens", [False, True])
def test_an_adapter_loads_on_its_base_with_any_tokens_that_it_added(tmp_path, added, trains_tokens):
    base = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "base"))
    base.resize_token_embeddings(tiny.VOCABULARY + added, mean_resizing=False)
    adapted = tiny.with_lora(base, trainable_token_indices=[5, 6] if trains_tokens else None).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    loaded = load_model(tmp_path / "adapter", is_trainable=True)
    assert isinstance(loaded, PeftModel) and any(each.requires_grad for each in loaded.parameters())
    torch.testing.assert_close(loaded.eval()(TOKENS).logits, adapted(TOKENS).logits)
    assert load_config(tmp_path / "adapter").vocab_size == tiny.VOCABULARY


def test_an_error_names_the_role_and_the_cause(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot load the target .*absent, which is not a folder"):
        load_model(tmp_path / "absent", role="target")
    tiny.model().config.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"Cannot load the target `.*model\.safetensors"):
        load_model(tmp_path, role="target")


@pytest.mark.parametrize("layout", ["one file", "shards", "pickle"])
def test_saved_weights_are_the_models_own(tmp_path, layout):
    state = (model := tiny.model()).state_dict()
    if layout == "pickle":
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        model.save_pretrained(tmp_path, max_shard_size="10KB" if layout == "shards" else "1GB")
    saved = SavedWeights(tmp_path)
    torch.testing.assert_close(dict(saved), dict(state), atol=0, rtol=0)
    assert saved.shape("lm_head.weight") == (tiny.VOCABULARY, 16)


@pytest.mark.parametrize("file", ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"])
def test_a_damaged_file_of_weights_is_named(tmp_path, file):
    assert not SavedWeights(tmp_path)
    (tmp_path / file).write_bytes(b"damaged")
    with pytest.raises(UsageError, match=f"Cannot read {file} of"):
        SavedWeights(tmp_path)


def test_an_adapter_in_the_folder_of_a_full_model_is_put_into_that_model(tmp_path):
    adapted = tiny.with_lora(load_model(tiny.save_model(tmp_path))).eval()
    adapted.save_pretrained(tmp_path)
    with works_or_names_its_needs("An adapter in the folder of a full model"):
        loaded = load_model(tmp_path)
    assert torch.allclose(loaded(TOKENS).logits, adapted(TOKENS).logits, atol=1e-6)
