"""What makes a step slow or large on a GPU, counted on any device: waits for it, collectives and saved activations."""

import copy
import gc
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback

from hfplugins import (
    BoosterCallback,
    ConstrainedSFTCallback,
    EWCCallback,
    LisaCallback,
    RetainCallback,
    VaccineCallback,
)
from hfplugins.distributed import ranks
from hfplugins.distributed.layouts import Layout
from hfplugins.distributed.optimizers import reset_moments
from hfplugins.distributed.weights import Update, Weights
from hfplugins.integration import gradients
from tests import tiny
from tests.contract.harness.backends import add_loss_scaler, reset
from tests.libraries import needs
from tests.training import at_setup, dpo_trainer, trainer

from .kit import DEVICE, HERE

ROWS = tiny.token_rows(6, seed=1)
PLUGINS = {
    "booster": partial(BoosterCallback, ROWS),
    "constrained_sft": ConstrainedSFTCallback,
    "ewc": partial(EWCCallback, ROWS, strength=1),
    "lisa": partial(LisaCallback, ROWS, alignment_steps=1, finetune_steps=2, proximal_warmup=0),
    "retain": partial(RetainCallback, max_new_tokens=4),
    "vaccine": VaccineCallback,
}


def waits(built, *, set_up):
    """How often values are read on the host, in the steps or before them."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    class Switch(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            profiler.stop() if set_up else profiler.start()

        def on_train_end(self, *args, **kwargs):
            set_up or profiler.stop()

    built.add_callback(Switch())
    set_up and profiler.start()
    built.train()
    calls = Counter(event.name() for event in profiler.profiler.kineto_results.events())
    return calls["aten::_local_scalar_dense"] + calls["aten::equal"]


@pytest.mark.parametrize(("name", "set_up"), [*((name, False) for name in PLUGINS), ("ewc", True)])
def test_waits_for_the_device_do_not_grow_with_the_model(tmp_path, name, set_up):
    """With a loss scaler and with unused weights, which each bring checks of their own."""
    counts = []
    for layers in (1, 3):
        model = tiny.model(lora=True, num_hidden_layers=layers)
        model.unused = nn.ParameterList(torch.ones(2) for _ in range(0 if set_up else layers))
        ours, stock = (
            trainer(tmp_path, *plugins, model=copy.deepcopy(model), max_steps=2, **HERE)
            for plugins in ([PLUGINS[name]()], [])
        )
        for built in (ours, stock):
            add_loss_scaler(built, autocast=False)
            built.accelerator.scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4)
            built.args.max_grad_norm = 0
        if name == "booster":  # which gives the unused weights a gradient, for the scaler to read
            stock.model.unused.requires_grad_(False), ours.model.unused.requires_grad_(False)
        counts.append(waits(ours, set_up=set_up) - waits(stock, set_up=set_up))
        reset()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("name", ["booster", "ewc", "lisa"])
def test_collectives_do_not_grow_with_the_model(tmp_path, monkeypatch, name):
    calls, all_reduce = Counter(), ranks.all_reduce
    for layers in (1, 3):
        monkeypatch.setattr(ranks, "all_reduce", lambda tensor, key=layers: calls.update([key]) or all_reduce(tensor))
        trainer(tmp_path, PLUGINS[name](), model=tiny.model(lora=True, num_hidden_layers=layers), **HERE).train()
    assert calls[1] == calls[3] > 0


def test_a_gradient_does_not_depend_on_how_it_is_cut_into_buckets(tmp_path, monkeypatch):
    def gradient():
        return at_setup(trainer(tmp_path, **HERE), lambda host: host.gradient(tiny.collate(ROWS)))

    whole = gradient()
    monkeypatch.setattr(gradients, "_BUCKET", 300)  # some weights are larger, and some share a bucket
    torch.testing.assert_close(gradient(), whole)


def live_bytes():
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("llama", False), ("opt", True)])
def test_ewc_estimates_with_no_more_activations_than_training_holds(tmp_path, family, lora):
    rows = [{"input_ids": [5 + n] * 200, "attention_mask": [1] * 200, "labels": [5 + n] * 200} for n in range(4)]
    model = tiny.model(family, lora=lora, num_hidden_layers=4)
    built = trainer(
        tmp_path,
        EWCCallback(rows, strength=1),
        model=model,
        rows=rows,
        activation_checkpointing=True,
        max_steps=1,
        **HERE,
    )
    held, start = {True: [], False: []}, []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: start.append(live_bytes()))
    model.get_output_embeddings().register_forward_pre_hook(
        lambda head, _: held[head.training].append(live_bytes() - start.pop())
    )
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):  # so Python sees them
        built.train()
    assert 0 < max(held[False]) < 1.1 * max(held[True])


def test_vaccines_probe_saves_nothing_for_the_gradients_of_weights(tmp_path):
    model, saved = tiny.model(num_hidden_layers=4), []
    model.register_forward_pre_hook(lambda *_: saved.append(0))

    def count(tensor):
        saved[-1] += tensor.ndim == 2 and tensor.size(1) == 33 and len(tensor) > 33  # the input of `down_proj`
        return tensor.detach()

    built = trainer(tmp_path, VaccineCallback(), model=model, per_device_train_batch_size=16, max_steps=1, **HERE)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        built.train()
    probe, training = saved
    assert probe == 0 < training


def test_ewc_recomputes_without_the_dropout_that_a_layer_applies_itself(tmp_path):
    """Also in a pass without gradients, as DPO's reference makes."""

    class WithReference(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            with torch.no_grad():
                reference = model(**inputs).loss
            return reference * model(**inputs).loss

    def squares(checkpointing):
        model = tiny.model("opt", dropout=0.5)
        built = trainer(tmp_path, model=model, cls=WithReference, activation_checkpointing=checkpointing, **HERE)
        return at_setup(
            built, lambda host: host.squared_gradients(host.side_data(ROWS), host.weights.names, per_row=True)
        )

    torch.testing.assert_close(squares(True), squares(False))


@needs(trl="1.20")
def test_alignment_steps_under_dpo_build_no_full_logits(tmp_path):
    lisa = LisaCallback(tiny.chat_rows(4), alignment_steps=1, finetune_steps=1)
    built, calls = dpo_trainer(tmp_path, lisa, max_steps=2, **HERE), []
    built.model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(True))
    built.train()
    assert built.state.log_history[0]["lisa/alignment_loss"] > 0 and not calls


def test_swapping_replicated_weights_copies_nothing():
    model = tiny.model().to(DEVICE)
    weights = Weights(Layout(model), {}, Update(), DEVICE)
    start = weights.snapshot("start")
    own, kept = model.lm_head.weight.data_ptr(), start["lm_head.weight"].data_ptr()
    with weights.swapped(start):
        assert (model.lm_head.weight.data_ptr(), start["lm_head.weight"].data_ptr()) == (kept, own)
    assert model.lm_head.weight.data_ptr() == own


@pytest.mark.parametrize("kind", ["AdamW8bit", "AdamW32bit"])
def test_a_reset_keeps_the_buffers_of_bitsandbytes_and_starts_afresh(kind):
    make = partial(getattr(pytest.importorskip("bitsandbytes").optim, kind), lr=0.1)

    def step(optimizer, weight):
        weight.grad = weight.detach().sin()
        optimizer.step()

    used = make([weight := nn.Parameter(torch.linspace(-1, 1, 8192, device=DEVICE))])
    step(used, weight)
    buffer = used.state[weight]["state1"]
    reset_moments(used)
    fresh = make([twin := copy.deepcopy(weight)])
    step(used, weight), step(fresh, twin)
    assert used.state[weight]["state1"] is buffer and torch.equal(weight, twin)
