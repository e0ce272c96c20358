import pytest
import torch

from hfplugins import BoosterCallback
from tests import tiny
from tests.training import trainer

ROWS = tiny.token_rows(2, seed=1)


def vector(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu()


@pytest.mark.parametrize(("dtype", "alpha"), [(torch.bfloat16, 0.002), (torch.float16, 0.0003)])
def test_weights_in_half_precision_take_the_whole_simulated_step_and_come_back(tmp_path, dtype, alpha):
    model, seen = tiny.model(hidden_size=64, intermediate_size=128).to(dtype), []
    start = vector(model.parameters())
    gradient = vector(torch.autograd.grad(model(**tiny.collate(ROWS)).loss, list(model.parameters())))
    model.register_forward_pre_hook(lambda *_: seen.append(vector(model.parameters())))
    trainer(tmp_path, BoosterCallback(ROWS, alpha=alpha), model=model, max_steps=1, learning_rate=0.0).train()
    assert float((start - seen[-1]) @ gradient / gradient.norm()) == pytest.approx(alpha, rel=0.2)
    assert torch.equal(vector(model.parameters()), start)
