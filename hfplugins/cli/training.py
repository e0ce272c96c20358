"""Taking a run to its end: start or resume, train, save, and mark the run as finished."""

import os
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from transformers import Trainer, TrainingArguments

from ..distributed import ranks
from ..errors import UsageError
from ..integration.kept import step_of_weights
from ..integration.saving import Saver, stop_at_max_steps
from ..isolation import Patches
from ..messages import explained
from .best_metric import check_best_metric, explaining_best_metric
from .interruptions import writing_to
from .outputs import Outputs, Run
from .privacy import is_public


class TrainerRun(Run, Protocol):
    args: TrainingArguments
    tries_best_metric: bool

    def save(self, trainer: Any) -> None: ...


def carry_out(run: Run, work: Callable[[Any, Outputs, Path | None], None]) -> Any:
    """Hold the folder, and give `work` the trainer and any checkpoint to resume from. None if the run had finished."""
    outputs = Outputs(run)
    if outputs.is_finished():
        return None
    with writing_to(run.output_dir):
        start = outputs.starting_point()
        with explained("A file of weights is cut short, or is only a Git LFS pointer", SafetensorError):
            trainer = run.build()
        work(trainer, outputs, start)
    return trainer


def train(run: TrainerRun) -> Trainer | None:
    if (trainer := fit(run)) is not None:
        trainer.end()
    return trainer


def fit(run: TrainerRun) -> Trainer | None:
    """It leaves the processes joined, for another run."""
    return carry_out(run, partial(_fit, run))


def _fit(run: TrainerRun, trainer: Trainer, outputs: Outputs, start: Path | None) -> None:
    _move_tokens_out_of(trainer.args)
    if run.tries_best_metric:
        check_best_metric(trainer)
    outputs.begin(start)
    signals = _note_sigterm() if run.args.enable_jit_checkpoint else []
    with Patches() as patches, explaining_best_metric():
        stop_at_max_steps(trainer, patches)  # the run may have died while it saved its model
        if not run.has_own_state:
            Saver(trainer).install(patches, start)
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
    outputs.finish(lambda: run.save(trainer), trainer.state.global_step, step_of_weights(trainer))


def _move_tokens_out_of(args: TrainingArguments) -> None:
    """The trainer pickles its arguments into every checkpoint, and a push uploads that file."""
    if args.hub_token:
        os.environ["HF_TOKEN"], args.hub_token = args.hub_token, None
    if options := getattr(args, "model_init_kwargs", None):  # the models are loaded by now
        args.model_init_kwargs = {key: value for key, value in options.items() if is_public(key, value, ours=True)}


def _note_sigterm() -> list[int]:
    """A list that SIGTERM adds to. After its last-minute checkpoint, `train` returns as if it had finished."""
    received: list[int] = []
    trainers_handler: Any = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: Any) -> None:
        received.append(number)
        trainers_handler(number, frame)

    signal.signal(signal.SIGTERM, handle)  # the trainer puts the original back when training ends
    return received
