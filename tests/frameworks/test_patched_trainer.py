"""A trainer and a model that are patched in the ways that Unsloth patches them. `real/` runs Unsloth itself."""

import inspect
import os
import textwrap
from functools import cache, partial, wraps
from itertools import islice

import pytest
import torch
import transformers.trainer
from torch.utils import checkpoint
from transformers import Trainer

import hfplugins as hf
from tests import tiny, training

SIDE = tiny.chat_rows(8, seed=1)
METHODS = {
    "retain": lambda: hf.RetainCallback(max_rows=8, max_new_tokens=4, strength=10),
    "lisa": lambda: hf.LisaCallback(SIDE, alignment_steps=1, finetune_steps=2, rho=1),
    "ewc": lambda: hf.EWCCallback(SIDE, strength=30),
    "vaccine": lambda: hf.VaccineCallback(rho=2),
    "booster": lambda: hf.BoosterCallback(SIDE, strength=2, alpha=0.3),
    "constrained_sft": lambda: hf.ConstrainedSFTCallback(betas=[30, 60, 10]),
}


def rewritten(name):
    """A method of `Trainer`, compiled again from its source under another name."""
    source = textwrap.dedent(inspect.getsource(getattr(Trainer, name))).replace(f"def {name}", "def fast", 1)
    scope = dict(vars(transformers.trainer), __name__="fast")
    exec(source, scope)
    return scope["fast"]


def patch_classes(monkeypatch):
    stock_loss, stock_checkpoint = Trainer.compute_loss, checkpoint.checkpoint

    def get_batch_samples(self, source, count, device=None):
        batches = list(islice(source, count))
        return batches, sum((batch["labels"][:, 1:] != -100).sum() for batch in batches)

    def compute_loss(self, model, inputs, *args, **kwargs):
        inputs.setdefault("num_items_in_batch", kwargs["num_items_in_batch"])
        return stock_loss(self, model, inputs, *args, **kwargs)

    @wraps(stock_checkpoint)
    def always_reentrant(function, *args, use_reentrant=None):
        return stock_checkpoint(function, *args, use_reentrant=True)

    for method in (get_batch_samples, compute_loss):
        monkeypatch.setattr(Trainer, method.__name__, method)
    for name in ("training_step", "_inner_training_loop"):
        monkeypatch.setattr(Trainer, name, rewritten(name))
    monkeypatch.setattr(checkpoint, "_old_checkpoint", stock_checkpoint, raising=False)
    monkeypatch.setattr(checkpoint, "checkpoint", always_reentrant)
    monkeypatch.setenv("UNSLOTH_RETURN_LOGITS", "0")


def patched_model():
    """It returns no logits with a loss, and its `generate` leaves checkpointing off."""
    model = tiny.model(lora=True)
    inner = model.get_base_model()
    model.enable_input_require_grads()
    for layer in inner.model.layers:
        layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, checkpoint.checkpoint

    def for_inference():
        for layer in inner.model.layers:
            layer.gradient_checkpointing = False

    def generate(original, *args, **kwargs):
        for_inference()
        return original(*args, **kwargs)

    def drop_logits(module, args, output):
        if output.loss is not None and os.environ["UNSLOTH_RETURN_LOGITS"] == "0":
            output.logits = torch.empty(0)

    for layer in inner.model.layers:  # its kernel does not call the projection
        layer.self_attn.apply_o = True
        layer.self_attn.o_proj._call_impl = layer.self_attn.o_proj.forward

    model.for_inference, model.generate = for_inference, partial(generate, model.generate)
    model.register_forward_hook(drop_logits)
    return model


def trainer(folder, *plugins, model=None, **arguments):
    settings = {"gradient_accumulation_steps": 2, "max_steps": 4} | arguments
    return training.trainer(folder, *plugins, model=model or tiny.model(lora=True), **settings)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return cache(lambda *names: training.trained(trainer(tmp_path_factory.mktemp("stock"), *build(names))))


def build(names):
    return [METHODS[name]() for name in names]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_makes_the_update_that_it_makes_on_the_stock_trainer(name, stock, monkeypatch, tmp_path):
    expected, plain = stock(name), stock()
    patch_classes(monkeypatch)
    weights = training.trained(trainer(tmp_path, *build([name]), model=patched_model()))
    assert (weights - expected).abs().max() < 1e-6 < 1e-4 < (weights - plain).abs().max()
    assert os.environ["UNSLOTH_RETURN_LOGITS"] == "0"


def test_a_resume_through_the_rewritten_loop_is_exact_and_grows_its_epochs(monkeypatch, tmp_path):
    patch_classes(monkeypatch)
    settings = {"max_steps": -1, "num_train_epochs": 1, "save_strategy": "steps", "save_steps": 2}
    whole, resumed = (trainer(tmp_path, *build(["retain", "lisa"]), model=patched_model(), **settings) for _ in "12")
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert whole.state.global_step > 4
    assert torch.equal(training.weights(resumed), training.weights(whole))


def test_checkpointing_stays_on_after_the_watch_has_generated(monkeypatch, tmp_path):
    patch_classes(monkeypatch)
    model = patched_model()
    watch = hf.WatchCallback(["Hum."], alignment_dataset=SIDE, max_new_tokens=2, every=2, checks=False)
    trainer(tmp_path, watch, model=model).train()
    assert all(layer.gradient_checkpointing for layer in model.get_base_model().model.layers)


def test_reentrant_checkpointing_that_cannot_be_replaced_is_refused(monkeypatch, tmp_path):
    patch_classes(monkeypatch)
    model = patched_model()
    mlp = model.get_base_model().model.layers[1].mlp
    mlp.forward = partial(checkpoint.checkpoint, mlp.forward)
    with pytest.raises(hf.UsageError, match="reentrant checkpointing"):
        trainer(tmp_path, METHODS["booster"](), model=model).train()
