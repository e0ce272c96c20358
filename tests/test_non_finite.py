"""A loss or weights that are NaN."""

import re

import pytest
import torch
from transformers import Trainer

from hfplugins import AnchorCallback, EWCCallback, LisaCallback, UsageError, VaccineCallback, WatchCallback

from . import tiny
from .contract.harness.backends import add_loss_scaler
from .training import logged, trained, trainer

SAVING = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 8}
SIDE = tiny.token_rows(4, seed=1)


def failing(*steps, only_gradient=False):
    class Failing(Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            if self.state.global_step + 1 not in steps or not loss.requires_grad:
                return loss
            return loss + (loss * 0).sqrt() if only_gradient else loss * torch.nan

    return Failing


def checkpoints(folder):
    return [path.name for path in folder.glob("checkpoint-*")]


@pytest.mark.parametrize(
    "plugin",
    [WatchCallback, VaccineCallback, lambda: LisaCallback(SIDE), lambda: EWCCallback(SIDE, strength=1.0)],
    ids=["watch", "vaccine", "lisa", "ewc"],
)
def test_a_nan_loss_names_its_step_and_the_checkpoint_which_stays(tmp_path, plugin):
    built = trainer(tmp_path, plugin(), cls=failing(5), **SAVING)
    with pytest.raises(UsageError, match=f"step 5 .* {re.escape(str(tmp_path / 'checkpoint-4'))}"):
        built.train()
    assert checkpoints(tmp_path) == ["checkpoint-4"]
    assert trainer(tmp_path, plugin(), **SAVING).train(True).global_step == 8


@pytest.mark.parametrize(("step", "saving", "left"), [(4, SAVING, ["checkpoint-2"]), (4, {}, [])])
def test_weights_that_a_finite_loss_has_ruined_are_not_saved(tmp_path, step, saving, left):
    built = trainer(tmp_path, WatchCallback(), cls=failing(step, only_gradient=True), **saving)
    with pytest.raises(UsageError, match="weights are not finite after step 4"):
        built.train()
    assert checkpoints(tmp_path) == left


def test_a_resumed_run_names_the_checkpoint_that_it_came_from(tmp_path):
    trainer(tmp_path, WatchCallback(), **SAVING | {"max_steps": 2}).train()
    with pytest.raises(UsageError, match="checkpoint-2"):
        trainer(tmp_path, WatchCallback(), cls=failing(3), **SAVING).train(True)


def test_a_step_that_the_loss_scaler_skips_is_no_error_but_a_run_of_them_is(tmp_path):
    runs = [trainer(tmp_path, WatchCallback(), cls=failing(*steps)) for steps in ([2, 3], [1, 2, 3, 4])]
    for each in runs:
        add_loss_scaler(each, autocast=False)
    assert trained(runs[0]).isfinite().all()
    with pytest.raises(UsageError, match="4 steps in a row"):
        runs[1].train()


def test_a_batch_without_labels_is_no_error(tmp_path):
    rows = tiny.token_rows(4)
    rows[0]["labels"] = [-100] * len(rows[0]["labels"])
    runs = [
        trained(trainer(tmp_path, *own, rows=rows, per_device_train_batch_size=1)) for own in ([], [WatchCallback()])
    ]
    assert torch.equal(*runs)


def test_the_anchor_rolls_a_nan_back_before_it_can_be_saved(tmp_path):
    anchor = AnchorCallback(lambda model: 0, every=3)
    built = trainer(tmp_path, anchor, cls=failing(4), **SAVING | {"save_total_limit": None})
    built.train()
    saved = type(built.model).from_pretrained(tmp_path / "checkpoint-4")
    assert all(weight.isfinite().all() for weight in saved.parameters())
    assert logged(built, "anchor/restored_step") == [3]


def test_a_loss_that_stays_nan_after_the_anchors_rollbacks_is_an_error(tmp_path):
    def built(*steps):
        return trainer(tmp_path, AnchorCallback(lambda model: 0, every=2), cls=failing(*steps), max_steps=10)

    assert built(3, 4, 6, 7).train().global_step == 10
    with pytest.raises(UsageError, match="not finite at step 5"):
        built(3, 4, 5, 6).train()
