"""Taking a job to its end: start or resume, train, save, and mark the run as finished."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from transformers import Trainer, TrainingArguments

from ..core import ranks
from ..core.errors import UsageError
from ..core.host.saving import stop_at_max_steps
from ..core.isolation import Patches
from . import outputs as folders
from .interruptions import writing_to
from .models import readable_weights


class Job(folders.Job, Protocol):
    args: TrainingArguments

    def build(self) -> Trainer: ...

    def save(self, trainer: Any) -> None: ...


def train(job: Job) -> Trainer | None:
    if (trainer := fit(job)) is not None:
        trainer.end()
    return trainer


def fit(job: Job) -> Trainer | None:
    """It leaves the processes joined, for another job."""
    outputs = folders.Outputs(job)
    if outputs.is_finished():
        return None
    with writing_to(job.output_dir):
        return _fit(job, outputs)


def _fit(job: Job, outputs: folders.Outputs) -> Trainer:
    start = outputs.starting_point()
    with readable_weights():
        trainer = job.build()
    _move_tokens_out_of(trainer.args)
    outputs.begin(start)
    signals = _note_sigterm() if job.args.enable_jit_checkpoint else []
    with Patches() as patches, _late_refusals():
        stop_at_max_steps(trainer, patches)  # the run may have died while it saved its model
        trainer.train(resume_from_checkpoint=start and str(start))
    if any(ranks.gather(signals)) and trainer.state.global_step < trainer.state.max_steps:
        ranks.report("Stopped by SIGTERM. The same command resumes the run.")
        raise SystemExit(128 + signal.SIGTERM)
    if trainer.state.global_step == 0:
        raise UsageError(
            "The run ended without a step, so nothing is saved. With `dataloader_drop_last`, the data must fill a "
            "batch on every process."
        )
    trainer.save_state()  # for `hfplugins report`
    outputs.finish(lambda: job.save(trainer), trainer.state.global_step)
    return trainer


@contextmanager
def _late_refusals() -> Iterator[None]:
    """The settings that the libraries look at only when they first need them."""
    try:
        yield
    except (KeyError, ValueError) as error:
        if re.match(r"Unknown loss type|The `metric_for_best_model`", cause := str(error).strip("\"'")):
            raise UsageError(cause) from error
        raise


def _move_tokens_out_of(args: TrainingArguments) -> None:
    """The trainer pickles its arguments into every checkpoint, and a push uploads that file."""
    if args.hub_token:
        os.environ["HF_TOKEN"], args.hub_token = args.hub_token, None
    (getattr(args, "model_init_kwargs", None) or {}).pop("token", None)


def _note_sigterm() -> list[int]:
    """A list that SIGTERM adds to. After its last-minute checkpoint, `train` returns as if it had finished."""
    received: list[int] = []
    trainers_handler: Any = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: Any) -> None:
        received.append(number)
        trainers_handler(number, frame)

    signal.signal(signal.SIGTERM, handle)  # the trainer puts the original back when training ends
    return received
