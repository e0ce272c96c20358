"""Point 7: a run that is resumed in new processes equals the uninterrupted one."""

import os
import signal
import time
from unittest import mock

import pytest
from transformers import TrainerCallback
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from .harness import backends
from .harness.case import Case
from .harness.launch import Job
from .harness.methods import GENERAL, METHODS, RESTRICTED
from .harness.runs import LEAST_EFFECT, build_trainer, difference, outcome, refusal

# Six steps take Lisa through AA FFF A. There are two differently set plugins of one class.
ALL = Case((*GENERAL, "ewc.batch_sum"), dropout=0.1, steps=6)
FULL = ALL.but(plugins=(*ALL.plugins, *RESTRICTED[:2]))
LORA = ALL.but(plugins=("lisa", "ewc", "anchor", "constrained_sft", "safe_lora"))  # the weights that they keep differ
ADAM = {"optim": "adamw_torch", "learning_rate": 3e-3, "lr_scheduler_type": "linear"}
SAVING = {"save_strategy": "steps", "save_steps": 1}


def uninterrupted(case, folder):
    trainer = build_trainer(case, folder, **ADAM, **SAVING)
    trainer.train()
    return outcome(trainer)


def resume(case, folder, step):
    trainer = build_trainer(case, folder, **ADAM)
    trainer.train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
    return outcome(trainer)


def _resumes(case, *steps):
    return [Job(resume, case, (step,), after=Job(uninterrupted, case)) for step in steps]


def _assert_resumed_exactly(case, step, resumed, expected):
    for ours, theirs in zip(resumed, expected, strict=True):
        assert ours.backend == theirs.backend == case.backend
        assert len(ours.windows) == case.steps - step
        assert difference(ours, theirs) == 0
        assert ours.logs == theirs.logs


@pytest.mark.parametrize("job", [j for m in METHODS for j in _resumes(ALL.but(plugins=(m,)), 3)], ids=str)
def test_each_method_resumes_exactly(job, launched):
    _assert_resumed_exactly(job.case, *job.arguments, launched(job), launched(job.after))


@pytest.mark.parametrize("job", _resumes(ALL.but(lora=True), 1, 2, 3, 5, 6), ids=str)
def test_resuming_is_exact_within_a_phase_on_a_switch_between_epochs_and_at_the_end(job, launched):
    _assert_resumed_exactly(job.case, *job.arguments, launched(job), launched(job.after))


@pytest.mark.parametrize(
    "job",
    [job for backend in backends.PARALLEL for job in _resumes(FULL.but(backend=backend), 3)]
    + [job for backend in ("zero3", "fsdp2") for job in _resumes(LORA.but(backend=backend), 3)]
    + _resumes(ALL.but(backend="zero2_offload", precision="bf16"), 3),
    ids=str,
)
def test_resuming_is_exact_on_every_back_end(job, launched):
    _assert_resumed_exactly(job.case, *job.arguments, launched(job), launched(job.after))


class _Terminating(TrainerCallback):
    """Sends SIGTERM to the last rank only, in the middle of the third step."""

    def __init__(self, trainer):
        (stock,) = [c for c in trainer.callback_handler.callbacks if isinstance(c, JITCheckpointCallback)]
        self.manager = stock.jit_manager
        self.manager.kill_wait = 0

    def on_substep_end(self, args, state, control, **kwargs):
        if state.global_step == 2 and args.process_index == args.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.01)


def terminated(case, folder):
    trainer = build_trainer(case, folder, **ADAM, enable_jit_checkpoint=True)
    trainer.add_callback(_Terminating(trainer))
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize(
    ("job", "reference"),
    [
        pytest.param(Job(resume, case, (3,), after=Job(terminated, case)), Job(uninterrupted, case), id=case.backend)
        for case in [ALL.but(lora=True), *[FULL.but(backend=backend) for backend in ("ddp", "zero2", "fsdp2")]]
    ],
)
def test_sigterm_to_one_rank_stops_all_after_the_step_with_an_exact_checkpoint(job, reference, launched):
    for stopped, finished in zip(launched(job.after), launched(reference), strict=True):
        assert len(stopped.logs) == 3
        assert difference(stopped, finished) > LEAST_EFFECT
    _assert_resumed_exactly(job.case, 3, launched(job), launched(reference))


def _on_its_own_node(case, folder, **arguments):
    """A trainer whose rank has a folder that the other never sees."""
    disk = folder / f"node{os.environ['RANK']}"
    return build_trainer(case, folder, **ADAM, output_dir=disk, save_on_each_node=True, **arguments)


_as_two_nodes = mock.patch.dict(os.environ, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


@_as_two_nodes
def train_on_two_disks(case, folder, step=None):
    trainer = _on_its_own_node(case, folder, save_strategy="steps", save_steps=3)
    trainer.train(resume_from_checkpoint=step and f"{trainer.args.output_dir}/checkpoint-{step}")
    return outcome(trainer)


@_as_two_nodes
def refuse_two_disks(case, folder):
    return refusal(_on_its_own_node(case, folder, **SAVING))


ADAPTER = ALL.but(backend="ddp", lora=True)


@pytest.mark.parametrize("job", [Job(train_on_two_disks, ADAPTER, (3,), Job(train_on_two_disks, ADAPTER))], ids=str)
def test_an_adapter_resumes_exactly_on_nodes_that_share_no_disk(job, launched):
    _assert_resumed_exactly(job.case, 3, launched(job), launched(job.after))


@pytest.mark.parametrize(
    "job",
    [Job(refuse_two_disks, ALL.but(backend=backend, lora=backend != "ddp")) for backend in backends.PARALLEL],
    ids=str,
)
def test_saving_on_each_node_is_refused_where_the_trainer_could_not_resume(job, launched):
    assert all("save_on_each_node" in message for message in launched(job))
