"""Each method makes the same update on a GPU as on a CPU."""

import pytest

from tests import tiny
from tests.training import trained, trainer

from .kit import needs_gpu
from .test_costs import PLUGINS

pytestmark = needs_gpu


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", PLUGINS)
def test_the_update_is_that_of_a_cpu(tmp_path, name, lora):
    def train(*plugins, use_cpu):
        model = tiny.model(lora=lora)
        return trained(trainer(tmp_path, *plugins, model=model, activation_checkpointing=True, use_cpu=use_cpu))

    found, expected = train(PLUGINS[name](), use_cpu=False), train(PLUGINS[name](), use_cpu=True)
    effect = (expected - train(use_cpu=True)).norm()
    assert (found - expected).norm() < effect / 100
