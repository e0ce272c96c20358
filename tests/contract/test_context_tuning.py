"""Context Tuning on two real processes, against one."""

import pytest
from safetensors.torch import load_file

from tests import tiny
from tests.context_tuning import kit

from .harness import backends
from .harness.case import Case
from .harness.launch import Job

BACKENDS = ["ddp", "zero2", "zero3"]
_ZERO3 = Case(backend="zero3", family="gpt2")


def tuned(case, folder, variant, resume=False, cut=None):
    """Five pairs in micro-batches of one leave the second rank's last one empty."""
    saving = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "adam_epsilon": 1e-3}
    settings = {"variant": variant, "learning_rate": 0.1, "per_device_train_batch_size": 1, "max_answer_tokens": 2}
    settings["max_example_tokens"] = cut
    model = tiny.model(case.family)  # before ZeRO-3 is on
    args = kit.arguments(folder / str(resume), **settings, **saving, **backends.training_arguments(case))
    model = backends.reload_sharded(case, model, folder / f"base{resume}")
    built = kit.ContextTuningTrainer(model, args, kit.DEMOS, kit.QUERIES, kit.TOKENIZER)
    icl = built.option_losses(kit.QUERIES)
    built.train(str(folder / "False/checkpoint-1") if resume else None)
    answers = built.option_losses(kit.QUERIES), built.generate(["ox", "bee", "heron"])
    built.save_model()
    (cache,) = load_file(folder / str(resume) / "adapter_model.safetensors").values()
    return backends.detect_backend(built), cache, icl, *answers


@pytest.mark.parametrize(
    "job",
    [Job(tuned, Case(backend=backend), ("kv",)) for backend in BACKENDS] + [Job(tuned, _ZERO3, ("prompt",))],
    ids=str,
)
def test_two_ranks_save_the_cache_of_one_and_give_its_answers(job, launched, tmp_path):
    _, cache, icl, losses, answers = tuned(job.case.baseline, tmp_path, *job.arguments)
    assert kit.gap(icl, losses) > 1e-3
    for backend, own_cache, own_icl, own_losses, own_answers in launched(job):
        assert (backend, own_answers) == (job.case.backend, answers)
        assert max(kit.gap(own_cache, cache), kit.gap(own_icl, icl), kit.gap(own_losses, losses)) < 1e-5


@pytest.mark.parametrize(
    "job",
    [Job(tuned, Case(backend=b), ("kv", True), after=Job(tuned, Case(backend=b), ("kv",))) for b in BACKENDS]
    + [Job(tuned, _ZERO3, ("kv", True), after=Job(tuned, _ZERO3, ("kv", False, 8)))],  # in the checkpoint's format
    ids=str,
)
def test_new_processes_resume_exactly(job, launched):
    for (backend, cache, *_), (_, uninterrupted, *_) in zip(launched(job), launched(job.after), strict=True):
        assert (backend, kit.gap(cache, uninterrupted)) == (job.case.backend, 0)
