import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import TrainerCallback

from hfplugins import EWCCallback, LisaCallback, UsageError, VaccineCallback
from hfplugins.distributed.layouts import Layout
from hfplugins.distributed.weights import Update, Weights

from .. import tiny
from ..training import at_setup, trainer

ROWS = tiny.token_rows(4, seed=1)
SHAPES = st.sampled_from([(), (3,), (8, 500), (600, 901), (530_001,), (2, 530_001)])  # around a bundle's size


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(st.lists(SHAPES, min_size=1, max_size=6))
def test_a_pull_equals_autograd_on_its_penalty_for_any_sizes(shapes):
    torch.manual_seed(0)
    model, update = nn.ParameterList(torch.randn(shape) for shape in shapes), Update()
    parameters = dict(model.named_parameters())
    anchor, importance = ({name: torch.rand_like(p) for name, p in parameters.items()} for _ in range(2))
    penalty = 3 / 2 * sum((importance[name] * (p - anchor[name]) ** 2).sum() for name, p in parameters.items())
    expected = torch.autograd.grad(penalty, list(model))
    for parameter in model:
        parameter.grad = torch.full_like(parameter, 4.0)
    update.loss_scale = 2.0

    pull = Weights(Layout(model), {}, update, torch.device("cpu")).pull(anchor, 3, importance)
    torch.testing.assert_close([p.grad for p in model], [4 + 2 * gradient for gradient in expected])
    norms = torch.cat([g.flatten() for g in expected]).double().norm().item(), 2 * sum(p.numel() for p in model) ** 0.5
    assert list(map(float, pull)) == pytest.approx([penalty.item(), *norms], rel=1e-4)


@pytest.mark.parametrize(
    "plugin", [LisaCallback(ROWS, alignment_steps=1, finetune_steps=5), EWCCallback(ROWS, strength=10)]
)
def test_weights_that_are_unused_or_frozen_on_the_way_stay_where_they_are(tmp_path, plugin):
    model = tiny.model()
    model.unused = nn.Parameter(torch.ones(2, 2))
    frozen = []

    class Freeze(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                frozen.append(model.lm_head.weight.requires_grad_(False).clone())

    built = trainer(tmp_path, plugin, Freeze(), model=model, optim="adamw_torch", weight_decay=0.1)
    built.train()
    assert torch.equal(model.unused.cpu(), torch.ones(2, 2))
    assert torch.equal(model.lm_head.weight, frozen[0])


@pytest.mark.parametrize("made", [torch.zeros(2), {"mean": torch.zeros(2)}, {"lm_head.weight": torch.zeros(2)}])
def test_keeping_what_could_not_be_resumed_is_refused_at_once(tmp_path, made):
    with pytest.raises(UsageError, match="takes a tensor per trainable parameter"):
        at_setup(trainer(tmp_path), lambda host: host.weights.keep("mine", lambda: made))


def test_plugins_let_go_of_a_model_and_of_its_snapshots(tmp_path):
    ewc, vaccine = EWCCallback(ROWS, strength=1), VaccineCallback()
    built = trainer(tmp_path, ewc, vaccine, max_steps=1)
    built.train()
    held = [weakref.ref(built.model.model.layers[0].self_attn.o_proj), weakref.ref(ewc._anchor["lm_head.weight"])]
    del built
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_mistyped_checkpoint_is_called_missing(tmp_path):
    with pytest.raises(UsageError, match="there is no such folder"):
        trainer(tmp_path, VaccineCallback()).train(str(tmp_path / "checkpoint-7"))
