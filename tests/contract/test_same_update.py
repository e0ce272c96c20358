"""Point 3: two real processes make the same update as one, on every back end."""

import pytest

from .harness.backends import OFFLOADED, PARALLEL
from .harness.case import Case
from .harness.launch import Job
from .harness.methods import GENERAL, GROUPS, METHODS, RESTRICTED
from .harness.runs import LEAST_EFFECT, assert_same_update, difference, train, trained

HALF_PRECISION_TOLERANCE = 1.5e-4

ALL = Case(GENERAL)
ON_EVERY_BACKEND = [*map(Case, GROUPS[:-1]), Case(GROUPS[-1], unused=True, max_grad_norm=0)]


def _jobs(backends, *cases):
    return [Job(train, case.but(backend=backend)) for backend in backends for case in cases]


def _assert_same_as_one_process(job, launched, record_property):
    expected = trained(job.case.baseline)
    for rank in launched(job):
        record_property("difference", difference(rank, expected))
        assert_same_update(job.case, rank, expected)
        for line, expected_line in zip(rank.logs, expected.logs, strict=True):
            ours = {key: value for key, value in expected_line.items() if key.split("/")[0] in [*METHODS, "total_loss"]}
            assert {key: line[key] for key in ours} == pytest.approx(ours, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("job", _jobs(PARALLEL, *ON_EVERY_BACKEND), ids=str)
def test_each_method_makes_the_same_update_and_logs_on_two_ranks(job, launched, record_property):
    _assert_same_as_one_process(job, launched, record_property)


@pytest.mark.parametrize(
    ("case", "setting"),
    [(case, each) for case in [*ON_EVERY_BACKEND, ALL.but(lora=True)] for each in case.plugins],
    ids=str,
)
def test_each_method_shows_in_the_run_that_it_shares(case, setting):
    """So the tests on two ranks would notice if any one of them did nothing."""
    without = case.but(plugins=tuple(other for other in case.plugins if other != setting))
    assert difference(trained(case), trained(without)) > max(LEAST_EFFECT, 2 * HALF_PRECISION_TOLERANCE)


@pytest.mark.parametrize(
    "job",
    _jobs(["ddp", "zero3", "fsdp2"], ALL.but(tied=True, checkpointing="reentrant"))
    + _jobs(["ddp", "fsdp2"], ALL.but(lora=True, checkpointing="non_reentrant", host="sft"))
    + _jobs(["zero2"], ALL.but(tied=True, checkpointing="non_reentrant"), ALL.but(window=2), ALL.but(host="own_step"))
    + _jobs(["zero3", "fsdp2"], ALL.but(host="dpo", lora=True), Case(RESTRICTED, host="sft", checkpointing="reentrant"))
    + _jobs(["zero3"], ALL.but(lora=True, checkpointing="reentrant"), ALL.but(family="moe"))
    + _jobs(["ddp"], ALL.but(family="moe"))
    + _jobs(["fsdp2"], ALL.but(checkpointing="fsdp")),
    ids=str,
)
def test_other_ways_of_training_make_the_same_update_on_two_ranks(job, launched, record_property):
    _assert_same_as_one_process(job, launched, record_property)


@pytest.mark.parametrize(
    "job",
    _jobs(OFFLOADED, ALL.but(unused=True))
    + _jobs(["zero0", "fsdp2_loaded", "zero3_persistent"], ALL)
    + _jobs(["fsdp2_loaded"], ALL.but(lora=True))  # whose adapter is replicated
    + _jobs([*OFFLOADED, "fsdp2_loaded", "zero3_persistent"], Case(RESTRICTED)),
    ids=str,
)
def test_offloading_and_other_layouts_make_the_same_update(job, launched, record_property):
    _assert_same_as_one_process(job, launched, record_property)


@pytest.mark.parametrize(
    "job",
    _jobs(["single", "ddp", "fsdp2"], ALL.but(precision="scaled"))
    + _jobs(["single", "fsdp2"], Case(RESTRICTED, precision="scaled")),
    ids=str,
)
def test_a_changing_loss_scale_does_not_change_the_update(job, launched, record_property):
    _assert_same_as_one_process(job, launched, record_property)


@pytest.mark.parametrize(
    "job",
    _jobs(["single", *PARALLEL, *OFFLOADED], ALL.but(precision="bf16"))
    + _jobs(["single"], ALL.but(precision="fp16"))
    # With its fp16 autocast DeepSpeed clips gradients that are still scaled, so even a stock run needs clipping off.
    + _jobs(["zero2", "zero3"], ALL.but(precision="fp16", max_grad_norm=0, lora=True)),
    ids=str,
)
def test_half_precision_agrees_with_fp32_within_its_tolerance(job, launched, record_property):
    for rank in launched(job):
        gap = difference(rank, trained(job.case.baseline))
        record_property("difference", gap)
        assert rank.backend == job.case.backend
        assert 1e-6 < gap <= HALF_PRECISION_TOLERANCE


@pytest.mark.parametrize("job", _jobs(["single", "zero2", "zero3"], Case(RESTRICTED[:2], precision="bf16")), ids=str)
def test_methods_that_subtract_two_passes_agree_in_bf16_within_a_fraction_of_their_effect(job, launched):
    expected = trained(job.case.baseline)
    for rank in launched(job):
        assert rank.backend == job.case.backend
        assert 1e-6 < difference(rank, expected) < difference(expected, trained(job.case.baseline.stock)) / 5
