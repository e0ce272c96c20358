"""A run that grows, and one that meets a NaN, on two real processes."""

import pytest
import torch

from hfplugins import UsageError
from hfplugins.distributed import ranks

from .harness import backends
from .harness.case import Case
from .harness.launch import Job
from .harness.runs import build_trainer, difference, outcome

EPOCHS = {
    "max_steps": -1,
    "num_train_epochs": 2,
    "lr_scheduler_type": "linear",
    "save_strategy": "steps",
    "save_steps": 5,
}
GROWING = [Case(("lisa",), backend) for backend in ("ddp", "zero2", "fsdp2")]


def train_for_epochs(case, folder, resume):
    momentum = "momentum=0.5"  # FSDP cannot load an optimizer without state
    trainer = build_trainer(case, folder / str(resume), optim_args=momentum, **EPOCHS)
    trainer.train(str(folder / "False/checkpoint-5") if resume else None)
    return outcome(trainer)


@pytest.mark.parametrize(
    "job",
    [Job(train_for_epochs, c, (True,), after=Job(train_for_epochs, c, (False,))) for c in GROWING],
    ids=str,
)
def test_lisas_run_of_epochs_grows_as_in_one_process_and_resumes_exactly(job, launched, tmp_path):
    expected = train_for_epochs(job.case.baseline, tmp_path, False)
    assert expected.logged("lisa/phase").count(0) == 4 < 5 < len(expected.logs)
    for run, resumed in zip(launched(job.after), launched(job), strict=True):
        assert run.backend == job.case.backend
        assert run.logged("learning_rate") == pytest.approx(expected.logged("learning_rate"))
        assert difference(run, expected) < 1e-6 and difference(run, resumed) == 0


def train_with_nan(case, folder, only_gradient):
    """On the last rank alone, at step 2."""
    trainer = build_trainer(case, folder, save_strategy="steps", save_steps=1, save_total_limit=1)
    compute = trainer.compute_loss

    def failing(*args, **kwargs):
        loss = compute(*args, **kwargs)
        if (trainer.state.global_step, ranks.rank()) != (1, 1):
            return loss
        return loss + (loss * 0).sqrt() if only_gradient else loss * torch.nan

    trainer.compute_loss = failing
    with pytest.raises(UsageError) as raised:
        trainer.train()
    return backends.detect_backend(trainer), str(raised.value), [path.name for path in folder.glob("checkpoint-*")]


@pytest.mark.parametrize(
    "job",
    [Job(train_with_nan, Case(("vaccine",), b), (True,)) for b in ("ddp", "zero2", "zero3", "fsdp2")]
    + [Job(train_with_nan, Case(("vaccine",), b), (False,)) for b in ("ddp", "zero2")],
    ids=str,
)
def test_a_nan_on_one_rank_stops_both_and_leaves_the_good_checkpoint(job, launched):
    for backend, message, checkpoints in launched(job):
        assert (backend, checkpoints) == (job.case.backend, ["checkpoint-1"])
        assert "step 2" in message and "checkpoint-1" in message
