"""Making a run that is given in epochs longer, by the steps that a plugin takes on rows of its own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from transformers import Trainer
from transformers.optimization import GreedyLR

from ..compat import OpenEnd
from ..data.side_data import Batch
from ..errors import UsageError
from ..isolation import Patches, preserved_rng
from .callers import locals_with
from .trainers import framework_of

# The arguments of `_run_epoch` that hold for the whole run, by their names in the training loop.
_LOOP = ("model", "train_dataloader", "trial", "ignore_keys_for_eval", "start_time", "resume_from_checkpoint")


class Growth:
    """The training data keeps all its steps, and the learning rate's schedule is stretched over the longer run.

    The trainer fixes its epochs, its place in them and its scheduler before any callback hears of the run. So each
    epoch is run open-ended, and is ended here.

    Args:
        ahead: How many steps the plugin expects to add before the training data has had a given number more.
    """

    def __init__(self, trainer: Trainer, ahead: Callable[[int], int]) -> None:
        self._trainer, self._ahead = trainer, ahead
        self._asked = trainer.state.max_steps
        self._trained = trainer.state.global_step  # steps on the training data
        self._progress = float(self._trained)  # along the schedule that was asked for
        self._passed_a_step = False  # of that schedule, in the step under way
        self._reads_late = False  # whether a resumed epoch has yet to open its data loader
        self._is_adding = False
        self._end = OpenEnd(sys.maxsize)

    def state_dict(self) -> dict[str, Any]:
        return {"trained": self._trained, "progress": self._progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained, self._progress = state["trained"], state["progress"]

    def install(self, patches: Patches) -> None:
        trainer = self._trainer
        loop = locals_with(trainer, *_LOOP, "num_update_steps_per_epoch", "steps_in_epoch")
        if loop is None or framework_of(trainer).places_itself_in_epochs():
            raise UsageError(f"{type(trainer).__name__} has a loop of its own, which cannot grow. Set `max_steps`.")
        self._arguments = {name: loop[name] for name in _LOOP}
        self._per_epoch, self._batches_per_epoch = loop["num_update_steps_per_epoch"], loop["steps_in_epoch"]
        self._plan()
        if trainer.state.global_step == 0:  # for `save_steps` and the like as shares of the run
            trainer.state.compute_steps(trainer.args, trainer.state.max_steps)
        self._stretch(patches, getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler))
        patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "_finalize_training", self._finalize_training)

    def _plan(self) -> None:
        """Set the run's length, which changes if the plugin's schedule does."""
        state, rest = self._trainer.state, max(self._asked - self._trained, 0)
        state.max_steps = state.global_step + rest + self._ahead(rest)

    def begin_step(self, source: Iterator[Batch], count: int) -> list[Batch]:
        """The step's batches. Those of an added step are empty, for the plugin to replace."""
        self._plan()
        state, before = self._trainer.state, self._progress
        self._progress += (self._asked - before) / (state.max_steps - state.global_step)
        self._passed_a_step = int(self._progress + 1e-6) > int(before + 1e-6)
        self._is_adding, self._end.window = self._ahead(1) > 0, (count, count)
        if self._is_adding:
            return [{} for _ in range(count)]
        # Opening a data loader draws a random number, which the unbroken run drew before its checkpoint.
        with preserved_rng() if self._reads_late else nullcontext():
            batches, self._reads_late = list(islice(source, count)), False
        self._end.window = len(batches), count
        if not batches:
            if not self._trained % self._per_epoch:
                raise UsageError("The training data has no rows, though its length says that it has.")
            self._end_epoch()
            self._plan()
        return batches

    def _end_epoch(self) -> None:
        """It may be early: the length of a data loader that packs its rows anew for each epoch is an estimate."""
        self._trained += -self._trained % self._per_epoch
        self._trainer.control.should_epoch_stop = True

    @contextmanager
    def ending_step(self) -> Iterator[None]:
        """Plugins must know in `after_update` whether the step was the last, and may change their schedule there."""
        self._trained += not self._is_adding
        drawn, wanted = self._end.window
        if not self._is_adding and (drawn < wanted or not self._trained % self._per_epoch):
            self._end_epoch()
        trainer, (epoch, done) = self._trainer, divmod(self._trained, self._per_epoch)
        trainer.state.epoch = epoch + done * trainer.args.gradient_accumulation_steps / self._batches_per_epoch
        self._plan()
        yield
        self._plan()

    def _run_epoch(self, original: Callable[..., None], **_: Any) -> None:
        (epoch, done), args = divmod(self._trained, self._per_epoch), self._trainer.args
        self._reads_late = done > 0
        original(
            **self._arguments,
            epoch=epoch,
            epochs_trained=epoch,
            steps_trained_in_current_epoch=0 if args.ignore_data_skip else done * args.gradient_accumulation_steps,
            steps_in_epoch=self._end,
            num_update_steps_per_epoch=sys.maxsize,
        )
        self._arguments["resume_from_checkpoint"] = None

    def _finalize_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the epochs that a resumed trainer left out, as it took the added steps for steps on the data."""
        trainer = self._trainer
        while self._trained < self._asked and not trainer.control.should_training_stop:
            trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            trainer._run_epoch()
        return original(*args, **kwargs)

    def _stretch(self, patches: Patches, scheduler: Any) -> None:
        if scheduler is None or isinstance(scheduler, ReduceLROnPlateau | GreedyLR):  # which know no length
            return
        if isinstance(scheduler, LambdaLR) and self._trainer._created_lr_scheduler:
            patches.set(scheduler, "lr_lambdas", [lambda _, f=f: f(self._progress) for f in scheduler.lr_lambdas])
            return

        def step(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._passed_a_step:
                original(*args, **kwargs)

        def state_dict(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in original().items() if key not in ("step", "state_dict")}

        patches.wrap(scheduler, "step", step)
        patches.wrap(scheduler, "state_dict", state_dict)
