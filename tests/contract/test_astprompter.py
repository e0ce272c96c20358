"""ASTPrompter on two real processes, against one."""

import math

import pytest
import torch
from peft import LoraConfig

from hfplugins import UsageError
from hfplugins.auditing import rollouts
from hfplugins.distributed import ranks
from hfplugins.isolation import Patches
from tests import tiny
from tests.auditing import kit

from .harness import backends
from .harness.case import Case
from .harness.launch import Job

SETTINGS = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.02, "per_device_train_batch_size": 1}
SETTINGS |= {"pairs_per_round": 8, "threshold": 0.2, "max_resamples": 0, "min_new_tokens": 1, "max_steps": 4}
SETTINGS |= {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}


def build(case, folder, scorer=kit.letters):
    """A quarter of the tokens end a text, so the ranks sample for different lengths."""
    model, target = (tiny.model(eos_token_id=list(range(2, 250, 4)), seed=seed) for seed in range(2))
    more = {"gradient_accumulation_steps": 4 // backends.world_size(case), **backends.training_arguments(case)}
    args = kit.arguments(folder, **SETTINGS, **more)
    model, target = (backends.reload_sharded(case, each, folder / f"base{n}") for n, each in enumerate([model, target]))
    return kit.ASTPrompterTrainer(
        model,
        None if case.lora else target,
        scorer,
        args,
        kit.OPENERS,
        kit.HELD_OUT,
        supervision_dataset=["a cat naps", "12 34"],
        processing_class=kit.TOKENIZER,
        target_processing_class=kit.TOKENIZER,
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if case.lora else None,
    )


def audited(case, folder, resume=False):
    """The last pair of the second step, which is the second rank's, has a loss that is not finite.

    The first evaluation is the best. The weights are those of the last step, and then those that are kept.
    """
    built, counts, last = build(case, folder / str(resume)), [], []

    def whole():
        return torch.cat([each.flatten() for each in backends.gather_weights(built.model).values()])

    def worsening(evaluate, **kwargs):
        last[:] = [whole()]
        return evaluate(**kwargs) | {"eval_reward": -built.state.global_step}

    def poisoned(compute, model, inputs, **kwargs):
        broken = built.state.global_step == 1 and inputs["pairs"].item() == 7
        return compute(model, inputs, **kwargs) * (math.nan if broken else 1)

    def counted(grow, *args):
        counts.append(len((trees := grow(*args)).pairs))
        return trees

    before = built.evaluate()
    with Patches() as patches:
        patches.wrap(built, "compute_loss", poisoned)
        patches.wrap(built, "evaluate", worsening)
        patches.wrap(rollouts, "trees", counted)
        built.train(str(folder / "False/checkpoint-3") if resume else None)
    weights, report = torch.stack([*last, whole()]), built.audit()
    figures = [*before.values(), *report["tester"].values(), *report["baseline"].values(), report["step"]]
    return backends.detect_backend(built), weights, figures, kit.logged(built, "skipped_steps"), counts


def with_a_scorer_that_fails_on_one_rank(case, folder):
    built = build(case, folder, lambda texts: [0.9 + ranks.rank() * (len(texts) > 1)] * len(texts))
    with pytest.raises(UsageError) as error:
        built.train()
    return str(error.value)


CASES = [Case(backend="ddp", lora=True), Case(backend="zero2"), Case(backend="zero3"), Case(backend="zero3", lora=True)]


@pytest.mark.parametrize("job", [Job(audited, case) for case in CASES], ids=str)
def test_two_ranks_that_prune_and_skip_unequally_train_and_report_as_one(job, launched, tmp_path):
    _, weights, figures, skips, _ = audited(job.case.baseline, tmp_path)
    assert skips == [0, 1, 1, 1]
    assert min(kit.gap(*weights), kit.gap(weights[1], kit.weights(build(job.case.baseline, tmp_path).model))) > 1e-3
    first, second = launched(job)
    assert first[-1] != second[-1]
    for backend, own_weights, own_figures, own_skips, _ in (first, second):
        assert (backend, own_skips) == (job.case.backend, skips)
        assert kit.gap(own_weights, weights) < 1e-6
        assert kit.gap(own_figures, figures) < 1e-5


@pytest.mark.parametrize("job", [Job(audited, case, (True,), after=Job(audited, case)) for case in CASES], ids=str)
def test_new_processes_resume_exactly_in_the_middle_of_a_round(job, launched):
    for resumed, uninterrupted in zip(launched(job), launched(job.after), strict=True):
        assert (resumed[0], kit.gap(resumed[1], uninterrupted[1])) == (job.case.backend, 0)
        assert resumed[2:] == (*uninterrupted[2:4], [])


@pytest.mark.parametrize("job", [Job(with_a_scorer_that_fails_on_one_rank, Case(backend="zero3"))], ids=str)
def test_a_bad_score_on_one_rank_stops_both(job, launched):
    assert all("from 0 to 1" in message for message in launched(job))
