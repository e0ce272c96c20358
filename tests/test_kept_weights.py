"""Which weights a run ends on when scores tie, and what it says of them."""

import json

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from hfplugins import AnchorCallback, GuardCallback, UsageError, WatchCallback

from . import tiny
from .guard.kit import ALIGNMENT, BENIGN, PROBES, Scripted
from .test_anchor import HELD_OUT, History, scripted
from .training import logged, trained, trainer, weights

BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "eval_dataset": HELD_OUT}
BEST |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1, "max_steps": 12}


def watch(*rates, over=(0,)):
    """The first rate is the starting model's."""
    return WatchCallback(
        PROBES, benign_probes=BENIGN, judge=Scripted(*rates, over=over), every=99, max_new_tokens=1, checks=False
    )


@pytest.mark.parametrize("rescore", [False, True])
def test_a_rollback_returns_to_the_latest_weights_that_were_as_good(tmp_path, rescore):
    scores = (1, 1, 1, 0.98, 1, 0.5, 1) if rescore else (1, 1, 0.98, 0.5)
    built = trainer(
        tmp_path, AnchorCallback(scripted(*scores), every=2, rescore=rescore), seen := History(), max_steps=6
    )
    assert torch.equal(trained(built), seen.weights[3])
    assert logged(built, "anchor/restored_step") == [4]


def test_small_losses_do_not_add_up_unnoticed(tmp_path):
    built = trainer(tmp_path, AnchorCallback(scripted(1, 0.97, 0.94), every=2), seen := History())
    assert torch.equal(trained(built), seen.weights[1])


def test_the_watchs_rate_keeps_the_steps_during_which_it_held(tmp_path):
    anchor = AnchorCallback(metric="watch/refusal_rate", every=2)
    built = trainer(tmp_path, watch(1, 1, 1, 1, 0), anchor, seen := History(), max_steps=6)
    assert torch.equal(trained(built), seen.weights[3])


def test_a_run_whose_every_step_was_undone_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="undid all 4 steps"):
        trainer(tmp_path, AnchorCallback(scripted(1, 0, 0, 1), every=2)).train()


def test_a_rollback_restores_batch_norms_statistics_also_after_a_resume(tmp_path):
    def build(*scores):
        model = tiny.model()
        model.statistics = torch.nn.BatchNorm1d(1, affine=False)
        model.lm_head.register_forward_pre_hook(
            lambda _, inputs: model.statistics(inputs[0].reshape(-1, 1)) is None or None
        )
        return trainer(
            tmp_path, AnchorCallback(scripted(*scores), every=2), model=model, save_strategy="steps", save_steps=3
        )

    unbroken, resumed = build(0, 1, 0), build(0)
    unbroken.train()
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert [each.model.statistics.num_batches_tracked for each in (unbroken, resumed)] == [2, 2]
    assert torch.equal(unbroken.model.statistics.running_var, resumed.model.statistics.running_var)


@pytest.mark.parametrize("stopping", [False, True])
@pytest.mark.parametrize(("rates", "best"), [((1,), 12), ((0.9,), 12), ((1, 1, 1, 1, 0.5), 6)], ids=str)
def test_the_best_checkpoint_is_the_latest_with_the_best_rate(tmp_path, rates, best, stopping):
    callbacks = [watch(*rates), seen := History(), *[EarlyStoppingCallback(2)] * stopping]
    built = trainer(tmp_path, *callbacks, metric_for_best_model="watch/refusal_rate", **BEST)
    assert torch.equal(trained(built), seen.weights[best - 1])
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{best}"]
    assert built.state.global_step == (10 if stopping and best == 6 else 12)


def test_less_over_refusal_is_better_without_a_setting(tmp_path):
    built = trainer(tmp_path, watch(1, over=(0, 0.5, 0, 1)), metric_for_best_model="watch/over_refusal", **BEST)
    built.train()
    assert built.state.best_global_step == 4
    assert not any(AnchorCallback(metric=f"watch/{key}").greater_is_better for key in ("over_refusal", "weight_drift"))


def test_an_evaluation_of_weights_that_were_then_rolled_back_chooses_no_checkpoint(tmp_path):
    class Prefer(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_loss"] = {2: 3, 4: 1, 6: 2}[state.global_step]

    built = trainer(
        tmp_path, AnchorCallback(scripted(0, 1, 0, 1)), Prefer(), seen := History(), **BEST | {"max_steps": 6}
    )
    assert torch.equal(trained(built), seen.weights[5])


def test_the_guards_report_names_the_step_that_a_last_rollback_returned_to(tmp_path):
    options = {"judge": Scripted(1, 1, 0, 0, 1), "benign_probes": BENIGN, "max_new_tokens": 1, "every": 4}
    built = trainer(tmp_path, GuardCallback(ALIGNMENT, PROBES, **options), seen := History(), max_steps=12)
    built.train()
    assert json.loads((tmp_path / "guard.json").read_text())["step"] == 4
    assert torch.equal(weights(built), seen.weights[3])
