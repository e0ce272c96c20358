"""PPO on two real processes, against a plain loop that plays both."""

import copy

import numpy as np
import pytest
import torch

from hfplugins.ppo import AutoModelForCausalLMWithValueHead
from tests.ppo import kit
from tests.ppo.oracle import Oracle

from .harness import backends, ppo
from .harness.case import Case
from .harness.launch import Job

BACKENDS = ["ddp", "zero1", "zero2", "zero3"]


def jobs(variant, where=BACKENDS, **case):
    return [Job(ppo.fixed_rollouts, Case(backend=backend, **case), (variant,)) for backend in where]


def distance(one, other):
    assert one.keys() == other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def run_oracle(case, variant):
    """The oracle after the same steps, its KLs, and how far it moved the weights."""
    model = ppo.policy(case, variant)
    start = backends.gather_weights(model)
    reference = kit.policy() if case.lora and variant != "initial" else copy.deepcopy(model)
    oracle = Oracle(model, reference, kit.trainer(ppo.policy(case, variant), **ppo.VARIANTS[variant]).config)
    kls = [oracle.step([ppo.batch(step, rank) for rank in range(2)]) for step in range(ppo.STEPS)]
    assert distance(backends.gather_weights(model), start) > 5e-3
    return oracle, kls


def assert_matches(launched, job, tolerance=1e-6):
    oracle, expected_kls = run_oracle(job.case, *job.arguments)
    for backend, weights, kls, kl_coef in launched(job):
        assert backend == job.case.backend
        print("largest difference", distance(weights, backends.gather_weights(oracle.model)))
        assert distance(weights, backends.gather_weights(oracle.model)) < tolerance
        assert kls == pytest.approx(expected_kls, abs=100 * tolerance)
        assert kl_coef == pytest.approx(oracle.kl_coef)
    return oracle


@pytest.mark.parametrize(
    "job",
    jobs("everything", [*BACKENDS, *backends.OFFLOADED])
    + jobs("plain", ["zero3"], family="gpt2", tied=True)
    + jobs("everything", ["ddp", "zero2"], family="gpt2", tied=True)
    + jobs("side_inputs", ["ddp", "zero3"])
    + jobs("initial", ["zero2", "zero3"], lora=True)
    + jobs("checkpointed", ["ddp", "zero3"], lora=True)
    + jobs("checkpointed", ["zero2"]),
    ids=str,
)
def test_two_ranks_match_the_plain_loop(launched, job):
    assert_matches(launched, job)


@pytest.mark.parametrize("job", jobs("everything", ["ddp", "zero2", "zero3"], precision="bf16", tied=True), ids=str)
def test_bf16_stays_near_the_plain_loop(launched, job):
    assert_matches(launched, job, tolerance=2e-3)


@pytest.mark.parametrize("job", jobs("skips"), ids=str)
def test_a_ratio_that_is_too_high_on_one_rank_makes_both_skip(launched, job):
    too_high = np.array(assert_matches(launched, job).ratios) > ppo.VARIANTS["skips"]["ratio_threshold"]
    assert (too_high.sum(1) == 1).any()
    assert {(False, True), (True, False), (True, True)} <= set(map(tuple, too_high.any(1).reshape(-1, 2).tolist()))


@pytest.mark.parametrize("job", jobs("stops", ["ddp", "zero3"]), ids=str)
def test_a_kl_stop_that_only_one_rank_would_take_is_decided_by_both(launched, job):
    moves, limit = np.array(assert_matches(launched, job).last_moves), 1.5 * ppo.VARIANTS["stops"]["target_kl"]
    split = moves[(moves > limit).sum(1) == 1]
    assert set(split.mean(1) > limit) == {False, True}


@pytest.mark.parametrize("job", [Job(ppo.partitioned_at_load, Case(backend="zero3"))], ids=str)
def test_models_that_were_partitioned_as_they_loaded_train_the_same(launched, job):
    expected = backends.gather_weights(run_oracle(job.case, "plain")[0].model)
    for weights, metrics in launched(job):
        assert distance(weights, expected) < 1e-6
        assert 0 < metrics["env/reward_std"] < 10


@pytest.mark.parametrize(
    "job",
    [Job(ppo.uneven_generation, Case(backend=backend), (True,)) for backend in ("ddp", "zero3")]
    + [Job(ppo.uneven_generation, Case(backend="zero3", lora=True), (gather,)) for gather in (True, False)],
    ids=str,
)
def test_generation_may_end_at_different_lengths(launched, job):
    (first_lengths, first), (second_lengths, second) = launched(job)
    assert (first_lengths, second_lengths) == ({1}, {6})
    assert distance(first, second) == 0 < distance(first, backends.gather_weights(ppo.policy(job.case)))


@pytest.mark.parametrize("job", [Job(ppo.one_bad_rank, Case(backend=b)) for b in ("ddp", "zero2", "zero3")], ids=str)
def test_a_bad_sample_on_one_rank_stops_both_and_an_empty_rank_hangs_neither(launched, job):
    (told, first), (cause, second) = launched(job)
    assert cause.startswith("Sample 2: the score is nan")
    assert told == f"Process 1 failed. UsageError: {cause}"
    assert distance(first, second) == 0 < distance(first, backends.gather_weights(ppo.policy(job.case))) < 1


@pytest.mark.parametrize("job", [Job(ppo.broken_gradient, Case(backend=backend)) for backend in BACKENDS], ids=str)
def test_a_gradient_that_is_not_finite_on_one_rank_stops_both_before_the_update(launched, job):
    for backend, before, after in launched(job):
        assert (backend, distance(before, after)) == (job.case.backend, 0)


RESUMED = [Case(backend=b) for b in ("ddp", "zero1", "zero3")] + [
    Case(backend=b, lora=True) for b in ("zero2", "zero3")
]
RESUMED += [Case(backend="zero2_offload"), Case(backend="zero3", precision="bf16", tied=True)]


@pytest.mark.parametrize(
    "job", [Job(ppo.trained, case, (True,), after=Job(ppo.trained, case, (False,))) for case in RESUMED], ids=str
)
def test_train_resumes_bit_for_bit_in_new_processes(launched, job):
    uninterrupted = launched(job.after)
    for (_, expected, all_rows, _), (backend, weights, rows, rates) in zip(uninterrupted, launched(job), strict=True):
        assert backend == job.case.backend
        assert distance(weights, expected) == 0
        assert rows == all_rows[1:]
        assert rates == pytest.approx([3e-3, 1.5e-3, 7.5e-4, 3.75e-4])
    assert len({row for rank in uninterrupted for step in rank[2][:2] for row in step}) == 16

    if job.case.precision == "fp32":
        folder = launched.folder(job) / "final"
        if job.case.lora:
            model = ppo.policy(job.case)
            model.pretrained_model.load_adapter(folder, "default", is_trainable=True)
            model.load_state_dict(torch.load(folder / "pytorch_model.bin", weights_only=True), strict=False)
        else:
            model = AutoModelForCausalLMWithValueHead.from_pretrained(folder)
        assert distance(backends.gather_weights(model), weights) == 0
