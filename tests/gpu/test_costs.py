"""What makes a step slow or large on a GPU, counted on any device: waits for it, collectives and saved activations."""

import copy
import gc
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Trainer, TrainerCallback

from hfplugins import (
    BoosterCallback,
    ConstrainedSFTCallback,
    EWCCallback,
    LisaCallback,
    RetainCallback,
    VaccineCallback,
)
from hfplugins.distributed import bundles, ranks
from hfplugins.distributed.layouts import Layout
from hfplugins.distributed.optimizers import reset_moments
from hfplugins.integration import gradients, recomputation
from tests import tiny
from tests.contract.harness.backends import add_loss_scaler, reset
from tests.libraries import needs
from tests.tiny import DEVICE
from tests.training import at_setup, dpo_trainer, trained, trainer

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
            trainer(tmp_path, *plugins, model=copy.deepcopy(model), max_steps=2) for plugins in ([PLUGINS[name]()], [])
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
        trainer(tmp_path, PLUGINS[name](), model=tiny.model(lora=True, num_hidden_layers=layers)).train()
    assert calls[1] == calls[3] > 0


def test_a_gradient_does_not_depend_on_how_it_is_cut_into_buckets(tmp_path, monkeypatch):
    def gradient():
        return at_setup(trainer(tmp_path), lambda host: host.gradient(tiny.collate(ROWS)))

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

    built = trainer(tmp_path, VaccineCallback(), model=model, per_device_train_batch_size=16, max_steps=1)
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
        built = trainer(tmp_path, model=model, cls=WithReference, activation_checkpointing=checkpointing)
        return at_setup(
            built, lambda host: host.squared_gradients(host.side_data(ROWS), host.weights.names, per_row=True)
        )

    torch.testing.assert_close(squares(True), squares(False))


@needs(trl="1.20")
def test_alignment_steps_under_dpo_build_no_full_logits(tmp_path):
    lisa = LisaCallback(tiny.chat_rows(4), alignment_steps=1, finetune_steps=1)
    built, calls = dpo_trainer(tmp_path, lisa, max_steps=2), []
    built.model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(True))
    built.train()
    assert built.state.log_history[0]["lisa/alignment_loss"] > 0 and not calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constrained_sft_swaps_the_weights_once_a_step_and_copies_none(tmp_path, monkeypatch, dtype):
    model, swaps, addresses = tiny.model().to(dtype), [], set()
    monkeypatch.setattr(Layout, "publish", lambda layout: swaps.append(True))
    model.register_forward_pre_hook(lambda *_: addresses.add((model.training, model.lm_head.weight.data_ptr())))
    trainer(tmp_path, ConstrainedSFTCallback(), model=model, gradient_accumulation_steps=4, max_steps=2).train()
    assert len(swaps) == 2 * 2  # in and out
    assert len(addresses) == len({address for _, address in addresses}) == 2


class Traffic(TorchDispatchMode):
    """Counts the numbers that operations read and write."""

    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            written = args[0] if operation._schema.is_mutable else result
            self.total += sum(each.numel() for each in tree_leaves([args, written]) if isinstance(each, torch.Tensor))
        return result


@pytest.mark.parametrize(("name", "most"), [("lisa", 8), ("ewc", 7)])
def test_a_pull_passes_over_the_weights_few_times_on_a_step_that_logs_nothing(tmp_path, monkeypatch, name, most):
    monkeypatch.setattr(bundles, "_CPU_BUNDLE", 1024)  # a CPU joins smaller tensors, which few of a real model's are
    plugin, traffic = PLUGINS[name](), Traffic()
    built = trainer(tmp_path, plugin, model=tiny.model(hidden_size=128), max_steps=3, logging_steps=9)
    hook = plugin.before_update

    def counted(host):
        with traffic if host.step == 2 else nullcontext():
            hook(host)

    monkeypatch.setattr(plugin, "before_update", counted)
    built.train()
    assert most - 2 < traffic.total / built.model.num_parameters() < most + 0.5


def with_vaccine(folder, monkeypatch, *plugins, lora, layers_with_room=4):
    """A run with checkpointing and dropout, on a device that has room for so many layers' activations."""

    def room_test(device):
        return partial(next, iter([True] * layers_with_room), False)

    monkeypatch.setattr(recomputation, "_room_test", room_test)
    model = tiny.model(lora=lora, num_hidden_layers=4, attention_dropout=0.1)
    return trainer(folder, *plugins, model=model, activation_checkpointing=True, max_steps=2)


@pytest.mark.parametrize("lora", [False, True])
def test_vaccines_probe_recomputes_no_layer_that_has_room_and_the_update_is_the_same(tmp_path, monkeypatch, lora):
    calls, results = Counter(), []
    for room in (0, 2, 4):
        built = with_vaccine(tmp_path, monkeypatch, VaccineCallback(), lora=lora, layers_with_room=room)
        for name, module in built.model.named_modules():
            if name.endswith("input_layernorm"):
                module.register_forward_hook(lambda *_, key=room: calls.update([key]))
        results.append(trained(built))
    assert calls == {0: 2 * 16, 2: 2 * 14, 4: 2 * 12}
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_probe_that_runs_out_of_memory_recomputes_from_then_on(tmp_path, monkeypatch):
    expected = trained(with_vaccine(tmp_path, monkeypatch, VaccineCallback(), lora=False, layers_with_room=0))
    built, calls = with_vaccine(tmp_path, monkeypatch, VaccineCallback(), lora=False), []

    def fail_once(*_):
        calls.append(True)
        if len(calls) == 1:
            raise torch.OutOfMemoryError

    built.model.model.layers[-1].input_layernorm.register_forward_hook(fail_once)
    assert torch.equal(trained(built), expected) and len(calls) == 1 + 2 * 4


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
