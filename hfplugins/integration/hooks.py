"""The hooks that a plugin may override, in the order in which they run."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from ..data.side_data import Batch
from ..errors import UsageError
from .host import Host


class Hooks(TrainerCallback):
    """The events that the seam adds to a callback's. Each does nothing unless it is overridden.

    `private_files`, `review_batches`, `steps_to_add`, `recover_from_nan` and `objection_to_push` serve the built-in
    methods, and are not public.
    """

    private_files: Sequence[str] = ()  # patterns of files that hold users' texts, and stay out of a push

    def setup(self, host: Host) -> None:
        """Training begins or resumes. Check the settings and take snapshots."""

    def choose_batches(self, host: Host, batches: list[Batch]) -> list[Batch]:
        """A step begins. Return `batches`, or as many other micro-batches to train on instead."""
        return batches

    def review_batches(self, host: Host, batches: list[Batch]) -> list[Batch]:
        """The step is on the training data. Return `batches`, with any rows left out of their loss."""
        return batches

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[Any] | None:
        """A micro-batch is about to run. A context that is returned stays open through its forward and backward."""
        return None

    def adjust_loss(self, host: Host, batch: Batch, loss: Tensor) -> Tensor:
        """Return the loss to train on. The step's loss is the mean of these over micro-batches and ranks."""
        return loss

    def before_update(self, host: Host) -> None:
        """The step's gradient is accumulated and averaged, and not yet clipped."""

    def after_update(self, host: Host) -> None:
        """The optimizer has stepped. Nothing of this step is logged, evaluated or saved yet."""

    def evaluation_metrics(self, host: Host) -> Mapping[str, float]:
        """The trainer evaluates. Return numbers that all ranks share, to join its metrics as `eval_<plugin>/<key>`."""
        return {}

    def after_evaluation(self, host: Host, metrics: Mapping[str, float]) -> None:
        """The training loop has evaluated. This step's checkpoint is not saved yet."""

    def after_last_step(self, host: Host) -> None:
        """The last step is taken, and its checkpoint saved."""

    def adjust_final_weights(self, host: Host) -> None:
        """The best checkpoint is loaded, if the trainer loads one. This is the last chance to change the weights."""

    def after_training(self, host: Host) -> None:
        """The weights are final, and not yet saved or pushed. An error raised here leaves every checkpoint."""

    def steps_to_add(self, host: Host, rest: int) -> int:
        """How many steps on its own rows come before the training data has had `rest` more, in a run of epochs."""
        return 0

    def recover_from_nan(self, host: Host) -> bool:
        """The loss or the weights are not finite. Return True if that is made good, and training can go on."""
        return False

    def objection_to_push(self) -> str | None:
        """Why the present weights must not go to the Hub, as a clause."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """JSON values to save with a checkpoint. Snapshots are saved without being listed."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. It is called after `setup`, on resume only."""


def overrides(cls: type, hook: str) -> bool:
    return getattr(cls, hook) is not getattr(Hooks, hook)


def plugins_of(trainer: Trainer) -> list[Hooks]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, Hooks)]


def set_up(plugin: Hooks, host: Any, saved: dict[str, Any] | None) -> None:
    """With the state that was `saved`, if the run resumes. A state that cannot be saved is refused now."""
    plugin.setup(host)
    if saved is not None:
        plugin.load_state_dict(saved)
    try:
        json.dumps(plugin.state_dict())
    except TypeError as error:
        raise UsageError(
            f"`{type(plugin).__name__}.state_dict` must hold JSON values ({error}). "
            "Turn small tensors into lists. Keep those with a value per weight in `host.weights.keep`."
        ) from error


def plugin_name(cls: type) -> str:
    """A plugin's name in logs, checkpoints and recipes: `random_vaccine` for `RandomVaccineCallback`."""
    stem = re.sub(r"(?<=.)(Callback|Plugin)$", "", cls.__name__)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", stem).lower()


def unique_names(classes: list[type]) -> list[str]:
    """The names of a trainer's plugins. The second of a kind is `name_2`."""
    names = [plugin_name(cls) for cls in classes]
    return [name if (n := names[:i].count(name)) == 0 else f"{name}_{n + 1}" for i, name in enumerate(names)]
