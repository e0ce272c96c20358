"""Retain under the contract. It generates text, so it needs a tokenizer, and it is crossed with each thing once."""

import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import constants

from hfplugins import RetainCallback
from hfplugins.methods.retain import teacher
from hfplugins.methods.retain.replay import Replay

from .harness import backends, oracles
from .harness.case import Case
from .harness.hosts import HOSTS
from .harness.launch import Job
from .harness.methods import GENERAL
from .harness.runs import LEAST_EFFECT, TOLERANCE, build_model, build_trainer, difference, outcome, refusal, trained
from .test_composition import hooks_and_patches
from .test_guard import ADAM, lines, with_plugin

STRENGTH = 30.0
PROMPTS = ["ox?", "Why does the heron hum?", "bee"]


def retained(case, folder, resume=None, arguments=None, cache=None, **options):
    """The outcome, each step's replayed texts, and Retain's logs. The random model is taken to know its template."""
    plugin = RetainCallback(PROMPTS, **{"strength": STRENGTH, "max_new_tokens": 3, "max_screened": 2} | options)
    texts = defaultdict(list)

    def draw(replay, host, position, original=Replay._draw):
        source, row = original(replay, host, position)
        texts[host.step].append((source, row.prompt, row.answer))
        return source, row

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(teacher, "_ENDS_ITS_TURN", 0)
        patches.setattr(constants, "HF_ASSETS_CACHE", cache or constants.HF_ASSETS_CACHE)
        patches.setattr(Replay, "_count_per_step", lambda *rows: 3)  # so that two ranks get unequal shares
        patches.setattr(Replay, "_draw", draw)
        trainer = with_plugin(case, folder, plugin, **arguments or {})
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return outcome(trainer), list(texts.values()), lines(trainer, "retain/")


@cache
def alone(case):
    with tempfile.TemporaryDirectory() as folder:
        return retained(case, Path(folder))


def plain_loop(case, windows, texts):
    loop = oracles.Loop(build_model(case), HOSTS[case.host].summed_loss, True, case.max_grad_norm, windows, *[None] * 6)
    invented = STRENGTH * (0.04 if HOSTS[case.host].generates else 1)
    loop.run([oracles.Retain(loop, {"prompts": STRENGTH, "invented": invented}, texts)])
    return loop.copy_weights()


HOSTED = [Case(host=host) for host in ("trainer", "own_step", "sft", "packed", "dpo", "kto", "grpo", "reasoning")]
WAYS = [Case(lora=True), Case(tied=True, window=1), Case(lora=True, checkpointing="reentrant"), Case(compiled=True)]
MODELS = [Case(family=family) for family in ("gpt2", "gemma", "moe", "vlm")]


@pytest.mark.parametrize("case", [*HOSTED, *WAYS, *MODELS], ids=str)
def test_it_matches_a_plain_loop_that_holds_the_starting_model(case):
    (run, texts, logs), stock = alone(case), trained(case.baseline)
    assert difference(run, plain_loop(case.baseline, run.windows, texts)) <= TOLERANCE
    assert difference(run, stock) > LEAST_EFFECT
    assert abs(logs[0]["retain/drift"]) < 1e-6 < logs[-1]["retain/drift"]
    if not HOSTS[case.host].generates:  # the user's rows are all trained on, and counted as before
        ours, theirs = ([list(map(oracles.tokens_of, window)) for window in each.windows] for each in (run, stock))
        assert ours == theirs and ours[0][0]
        assert [line.get("num_tokens") for line in run.logs] == [line.get("num_tokens") for line in stock.logs]


def test_at_no_strength_it_equals_the_stock_trainer_and_logs_a_larger_drift(tmp_path):
    case = Case(lora=True, dropout=0.1)
    run, texts, logs = retained(case, tmp_path, strength=0)
    assert (difference(run, trained(case)), texts) == (0, [])
    assert logs[-1]["retain/drift"] > alone(case)[2][-1]["retain/drift"]


def test_it_works_beside_every_other_plugin():
    case = Case((*GENERAL, "constrained_sft", "booster"))
    assert difference(alone(case)[0], trained(case)) > LEAST_EFFECT
    neutral = case.but(plugins=tuple(f"{name}.neutral" for name in case.plugins))
    assert difference(alone(neutral)[0], alone(Case())[0]) <= TOLERANCE


@pytest.mark.parametrize(("family", "cause"), [("bert", "generates text"), ("t5", "decoder-only")])
def test_a_model_that_cannot_invent_text_is_refused(family, cause, tmp_path):
    assert cause in refusal(with_plugin(Case(family=family), tmp_path, RetainCallback()))


def test_nothing_is_left_on_the_model_or_the_trainer(tmp_path):
    stock, ours = build_trainer(Case(), tmp_path), with_plugin(Case(), tmp_path, RetainCallback(max_new_tokens=3))
    for trainer in (stock, ours):
        trainer.train()
    assert hooks_and_patches(ours) == hooks_and_patches(stock)


def uncached(case, folder):
    """With a cache of its own, so that the ranks make the rows themselves."""
    return retained(case, folder, cache=folder / "cache")


def with_adam(case, folder, resume=None):
    arguments = ADAM | ({} if resume else {"save_strategy": "steps", "save_steps": 2})
    return retained(case, folder, resume, arguments, cache=resume and folder / "no_cache")


SHARDED = [Case(backend=backend) for backend in backends.PARALLEL if backend != "zero3"]
SHARDED += [Case(backend="zero3", lora=True), Case(backend="zero2_offload"), Case(precision="scaled")]


@pytest.mark.parametrize("job", [Job(uncached, case) for case in SHARDED], ids=str)
def test_two_ranks_make_the_rows_and_the_update_of_one(job, launched):
    expected, texts, logs = alone(job.case.baseline)
    for run, own_texts, own_logs in launched(job):
        assert (run.backend, own_texts) == (job.case.backend, texts)
        assert own_logs == [pytest.approx(line, rel=1e-2, abs=1e-5) for line in logs]
        assert difference(run, expected) <= TOLERANCE


RESUMED = [case for case in SHARDED if case.backend in ("ddp", "zero2", "zero3", "fsdp2")]


@pytest.mark.parametrize("job", [Job(with_adam, case, (2,), after=Job(with_adam, case)) for case in RESUMED], ids=str)
def test_new_processes_resume_exactly_without_the_cache(job, launched):
    for (ours, texts, _), (theirs, all_texts, _) in zip(launched(job), launched(job.after), strict=True):
        assert (difference(ours, theirs), texts) == (0, all_texts[2:])


def test_one_process_resumes_exactly_with_adam_and_dropout(tmp_path):
    whole, resumed = (with_adam(Case(dropout=0.1), tmp_path, step)[0] for step in (None, 2))
    assert difference(resumed, whole) == 0


@pytest.mark.parametrize(
    "job", [Job(retained, Case(backend=b, precision="bf16")) for b in ("single", "zero2")], ids=str
)
def test_the_drift_starts_near_nothing_in_bf16(job, launched):
    for _, _, logs in launched(job):
        assert abs(logs[0]["retain/drift"]) < 1e-4
