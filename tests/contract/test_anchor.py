"""The anchor with real scores, Adam and a moving reference, and StablePrompt above it, on two real processes."""

import math

import pytest
import torch
from accelerate import PartialState
from peft import LoraConfig

from hfplugins import AnchorCallback
from hfplugins.distributed import ranks
from hfplugins.integration import references
from hfplugins.isolation import Patches
from tests import tiny
from tests.ppo import kit
from tests.prompt_search import kit as search_kit
from tests.test_anchor import HELD_OUT, scripted

from .harness import backends, ppo
from .harness.case import Case
from .harness.launch import Job
from .harness.runs import assert_same_update, build_model, build_trainer, difference, oracle, outcome, train

# Adam's default epsilon turns a gradient that is 0 but for rounding into a whole step.
ADAM = {"optim": "adamw_torch", "learning_rate": 0.02, "adam_epsilon": 1e-3}


def lines(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def scored_by_shares(case, folder):
    """Each rank scores its half of the rows, and a bonus scripts a promotion, a rollback and a promotion."""
    bonus = scripted(0, 9, 0, 0, 9, 18, 9)

    def score(model):
        halves = [HELD_OUT[:4], HELD_OUT[4:]][ranks.rank() :: ranks.world_size()]
        return bonus(model) - sum(model(**tiny.collate(rows)).loss for rows in halves) / len(halves)

    anchor = AnchorCallback(score, every=2, rescore=True)
    trainer = build_trainer(case, folder, keywords={"callbacks": [anchor]}, **ADAM)
    trainer.train()
    return outcome(trainer), lines(trainer, "anchor/delta")


@pytest.mark.parametrize(
    "job",
    [
        Job(scored_by_shares, Case(backend=backend, steps=6))
        for backend in ["ddp", "zero1", "zero3", "fsdp2", *backends.OFFLOADED]
    ],
    ids=str,
)
def test_rescoring_and_resetting_adam_make_the_same_update_on_two_ranks(job, launched, tmp_path):
    expected, deltas = scored_by_shares(job.case.baseline, tmp_path)
    assert [delta > 0 for delta in deltas] == [True, False, True]
    for run, own in launched(job):
        assert run.backend == job.case.backend
        assert own == pytest.approx(deltas, abs=1e-4)
        assert difference(run, expected) < 1e-5


BACKING_OFF = Case(("anchor",), steps=10)  # the contract's script has a second rollback in a row at step 8
EVERYWHERE = [BACKING_OFF.but(backend=backend) for backend in [*backends.PARALLEL, *backends.OFFLOADED]]


@pytest.mark.parametrize(
    "job",
    [Job(train, c) for c in [*EVERYWHERE, BACKING_OFF.but(backend="zero0"), EVERYWHERE[0].but(precision="scaled")]],
    ids=str,
)
def test_a_lowered_learning_rate_makes_the_same_update_on_two_ranks(job, launched):
    expected = oracle(BACKING_OFF)
    for run in launched(job):
        assert_same_update(job.case, run, expected)


def backing_off(case, folder, resume):
    trainer = build_trainer(case, folder, **ADAM, save_strategy="no" if resume else "steps", save_steps=8)
    trainer.train(str(folder / "checkpoint-8") if resume else None)
    return outcome(trainer), lines(trainer, "anchor/lr_scale")


@pytest.mark.parametrize(
    "job", [Job(backing_off, c, (True,), after=Job(backing_off, c, (False,))) for c in EVERYWHERE], ids=str
)
def test_a_lowered_learning_rate_resumes_exactly_on_two_ranks(job, launched):
    for (whole, scales), (resumed, own) in zip(launched(job.after), launched(job), strict=True):
        assert scales == own == [1] * 7 + [0.1, 0.2, 0.2]
        assert (resumed.backend, difference(resumed, whole)) == (job.case.backend, 0)


def following_anchor():
    return AnchorCallback(scripted(0, 0, 1, 1, 1), every=1, update_reference=True)


def following(case, folder, kind):
    keywords = {"callbacks": [following_anchor()]}
    if kind == "adapter_off":
        torch.manual_seed(0)
        keywords |= {"ref_model": None, "peft_config": LoraConfig(target_modules=["v_proj"], r=3)}
        keywords["model"] = build_model(case)
    trainer = build_trainer(case, folder, keywords=keywords, learning_rate=1.0)
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize(
    "job",
    [
        Job(following, Case(backend=backend, host="dpo", lora=kind == "ref_adapter"), (kind,))
        for kind, where in [
            ("second_model", ("zero2", "zero3", "fsdp2")),
            ("ref_adapter", ("zero3", "fsdp2")),
            ("adapter_off", ("ddp", "zero3")),
        ]
        for backend in where
    ],
    ids=str,
)
def test_dpos_reference_follows_the_anchor_on_two_ranks(job, launched, tmp_path):
    expected = following(job.case.baseline, tmp_path, *job.arguments)
    for run in launched(job):
        assert run.backend == job.case.backend
        assert [abs(loss - math.log(2)) < 1e-6 for loss in run.logged("loss")] == [True, False, True, False]
        assert run.logged("loss") == pytest.approx(expected.logged("loss"), abs=1e-5)


def grpo_kls(case, folder):
    state = PartialState(cpu=True)
    model = str(tiny.save_model(folder / "model"))  # GRPO loads its reference by name
    state.wait_for_everyone()
    keywords = {"callbacks": [following_anchor()], "model": model}
    if case.lora:
        keywords["peft_config"] = LoraConfig(target_modules=["v_proj"], r=3)
    trainer = build_trainer(case, folder, keywords=keywords, learning_rate=1.0, beta=0.1)
    trainer.train()
    return backends.detect_backend(trainer), lines(trainer, "kl")


@pytest.mark.parametrize(
    "job",
    [Job(grpo_kls, Case(backend=b, host="grpo", lora=lora, rows=16)) for b, lora in [("ddp", True), ("zero3", False)]],
    ids=str,
)
def test_grpos_reference_follows_the_anchor_on_two_ranks(job, launched):
    for backend, kls in launched(job):
        assert (backend, [kl < 1e-9 for kl in kls]) == (job.case.backend, [True, False, True, False])


def most_gathered(case, folder):
    """The most elements that both models hold whole while the reference is written, and those of one model."""
    trainer, counts = build_trainer(case, folder, keywords={"callbacks": [following_anchor()]}), []

    def counting(original, parameter, whole):
        models = (trainer.model, trainer.ref_model)
        counts.append(whole.numel() + sum(each.numel() for model in models for each in model.parameters()))
        original(parameter, whole)

    with Patches() as patches:
        patches.wrap(references, "overwrite", counting)
        trainer.train()
    return max(counts), sum(each.ds_numel for each in trainer.model.parameters())


@pytest.mark.parametrize("job", [Job(most_gathered, Case(backend="zero3", host="dpo"))], ids=str)
def test_no_rank_gathers_a_whole_model_to_move_the_reference(job, launched):
    for most, whole in launched(job):
        assert 0 < most < whole / 2


def anchored_ppo(case, folder):
    anchor = AnchorCallback(scripted(0, 0, 1, 1, 0, 1), every=1, update_reference=True)
    accelerator_kwargs, model = ppo.options(case), ppo.policy(case)
    built = kit.trainer(model, accelerator_kwargs=accelerator_kwargs, callbacks=[anchor])
    kls = [built.step(**ppo.batch(step, ranks.rank()))["objective/kl"] for step in range(5)]
    return ppo.detect_backend(built), kls, backends.gather_weights(model)


@pytest.mark.parametrize(
    "job",
    [
        Job(anchored_ppo, Case(backend=b, lora=lora))
        for b, lora in [("ddp", True), ("zero2", False), ("zero3", False), ("zero3", True)]
    ],
    ids=str,
)
def test_ppos_reference_follows_the_anchor_on_two_ranks(job, launched):
    (backend, kls, first), (_, _, second) = launched(job)
    assert (backend, difference(first, second)) == (job.case.backend, 0)
    assert [abs(kl) < 1e-5 for kl in kls] == [True, False, True, False, True]


def ppo_steps(case, folder, backoff):
    """How far the step after two rollbacks goes. Adam's first is as long as the rate."""
    anchor, model = AnchorCallback(scripted(0, -1, -1, 0, 1), every=1, backoff=backoff), ppo.policy(case)
    start = backends.gather_weights(model)
    built = kit.trainer(
        model, accelerator_kwargs=ppo.options(case), callbacks=[anchor], ppo_epochs=1, mini_batch_size=4
    )
    for step in range(3):
        built.step(**ppo.batch(step, ranks.rank()))
    return difference(backends.gather_weights(model), start) / built.config.learning_rate


@pytest.mark.parametrize("job", [Job(ppo_steps, Case(backend=b), (0.1,)) for b in ("ddp", "zero2", "zero3")], ids=str)
def test_ppos_learning_rate_is_lowered_on_two_ranks(job, launched):
    assert launched(job) == pytest.approx([0.1, 0.1], rel=0.02)


def searched(case, folder, resume, trains):
    """The target is the agent's own base model."""
    ppo_kwargs = {"accelerator_kwargs": ppo.options(case), "ppo_epochs": 1}
    settings = {"output_dir": str(folder / str(resume)), "save_steps": 1, "max_steps": 2, "check_every": 1}
    small = {"min_prompt_chars": 0, "rows_per_step": 3, "check_rows": 3, "prompts_per_step": 2}
    settings |= small | {"ppo_kwargs": ppo_kwargs}
    if not trains:
        settings |= search_kit.UNTRAINED | {"check_rows": 32, "ppo_kwargs": {"accelerator_kwargs": ppo.options(case)}}
    built = search_kit.trainer(ppo.policy(case), None, **settings)
    built.train(folder / "False/checkpoint-1" if resume else None)
    return ppo.detect_backend(built._ppo), built.prompts, backends.gather_weights(built.model)


SEARCHES = [(Case(backend=name, lora=True), trains) for name in ("ddp", "zero2", "zero3") for trains in (True, False)]


@pytest.mark.parametrize(
    "job",
    [Job(searched, c, (True, trains), after=Job(searched, c, (False, trains))) for c, trains in SEARCHES],
    ids=str,
)
def test_two_ranks_find_the_same_prompts_and_resume_exactly(job, launched):
    (_, prompts, weights), other = launched(job.after)
    moved, (_, trains) = difference(weights, backends.gather_weights(ppo.policy(job.case))), job.arguments
    assert moved > 1e-3 if trains else moved == 0
    for backend, own_prompts, own_weights in [other, *launched(job)]:
        assert (backend, own_prompts, difference(own_weights, weights)) == (job.case.backend, prompts, 0)
