"""transformers swaps a GPU's kernels with the model's mode, and some of those for inference have no backward."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.libraries import needs
from tests.training import trainer

from .test_costs import PLUGINS

pytestmark = needs(transformers="5.27")


@pytest.fixture
def model(tmp_path):
    """On the CPU it keeps track of the mode, and has no kernel to download."""
    loaded = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path / "model"))
    if not loaded.use_kernels:
        pytest.skip("kernels from the Hub are turned off")
    return loaded


@pytest.mark.parametrize("name", ["constrained_sft", "ewc", "retain"])
def test_every_pass_with_gradients_has_the_kernels_of_training(tmp_path, model, name):
    from kernels import Mode

    modes = []
    model.register_forward_pre_hook(lambda *_: modes.append(model.kernels_mode) if torch.is_grad_enabled() else None)
    trainer(tmp_path, PLUGINS[name](), model=model, max_steps=2).train()
    assert set(modes) == {Mode.TRAINING}
    assert model.training and model.use_kernels and model.kernels_mode == Mode.TRAINING
