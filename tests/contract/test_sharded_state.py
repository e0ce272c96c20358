"""Point 8: a rank holds only its share of plugin state, and the ranks act together."""

import pytest
import torch

from hfplugins import Plugin

from .harness.backends import PARALLEL
from .harness.case import Case
from .harness.launch import Job
from .harness.methods import GENERAL, method_spec
from .harness.runs import (
    LEAST_EFFECT,
    TOLERANCE,
    build_model,
    build_plugins,
    build_trainer,
    difference,
    outcome,
    train,
    trained,
)
from .test_same_update import ON_EVERY_BACKEND


@pytest.mark.parametrize("job", [Job(train, c.but(backend=b)) for b in PARALLEL for c in ON_EVERY_BACKEND], ids=str)
def test_a_rank_holds_its_share_of_the_state_and_only_for_trainable_weights(job, launched):
    ranks = launched(job)
    copies = sum(method_spec(setting).copies for setting in job.case.plugins)
    whole = copies * sum(weight.nbytes for weight in ranks[0].weights.values())
    if job.case.backend == "ddp":
        assert [rank.state_bytes for rank in ranks] == [whole, whole]
    else:
        assert sum(rank.state_bytes for rank in ranks) == whole
        assert max(rank.state_bytes for rank in ranks) <= 0.6 * whole  # odd sizes do not halve


class _Exporting(Plugin):
    def setup(self, host):
        self.start = host.weights.snapshot("start")

    def after_update(self, host):
        self.exported = host.weights.gather(self.start)
        self.distance = float(host.weights.squared_distance(self.start))


def export_a_snapshot(case, folder):
    plugin = _Exporting()
    trainer = build_trainer(case, folder, keywords={"callbacks": [plugin]})
    trainer.train()
    return plugin.exported, plugin.distance, outcome(trainer)


@pytest.mark.parametrize("job", [Job(export_a_snapshot, Case(backend=b, steps=1)) for b in PARALLEL], ids=str)
def test_the_shares_of_a_snapshot_make_up_the_starting_weights(job, launched):
    start = {name: weight.detach() for name, weight in build_model(job.case).named_parameters()}
    for exported, distance, run in launched(job):
        assert run.backend == job.case.backend
        assert difference(exported, start) == 0
        moved = sum(float((run.weights[name] - start[name]).square().sum()) for name in start)
        assert distance == pytest.approx(moved, rel=1e-4) and moved > 0


class _Overflowing(Plugin):
    """Spoils the gradient of step 2 on the last rank only."""

    def __init__(self, here):
        self.here = here

    def adjust_loss(self, host, batch, loss):
        return loss * torch.inf if self.here and host.step == 2 else loss


def overflow_on_one_rank(case, folder):
    trainer = build_trainer(case.stock, folder)
    last = trainer.args.process_index == trainer.args.world_size - 1
    for plugin in [*build_plugins(case), _Overflowing(last)]:
        trainer.add_callback(plugin)
    trainer.train()
    return outcome(trainer), trainer.accelerator.scaler.get_scale()


KEEPING_STEPS = tuple(name for name in GENERAL if name != "anchor")  # which would roll the spoilt step back


@pytest.mark.parametrize(
    "job",
    [Job(overflow_on_one_rank, Case(KEEPING_STEPS, backend=b, precision="scaled")) for b in ("ddp", "fsdp2")],
    ids=str,
)
def test_all_ranks_skip_a_step_that_overflows_on_one(job, launched, tmp_path):
    expected, scale = overflow_on_one_rank(job.case.but(backend="single"), tmp_path)
    assert difference(expected, trained(job.case.baseline)) > LEAST_EFFECT
    for run, rank_scale in launched(job):
        assert (run.backend, rank_scale) == (job.case.backend, scale)
        assert difference(run, expected) <= TOLERANCE
