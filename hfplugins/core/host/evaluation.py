"""The trainer's evaluation, run for a plugin."""

from transformers import Trainer

from ..errors import UsageError
from ..isolation import Patches, preserved_attributes
from ..measuring import aside


def unseen(trainer: Trainer, seed: int) -> dict[str, float]:
    """It may be of weights that are not the run's, so early stopping and the loggers must not hear of it."""
    if trainer.eval_dataset is None:
        raise UsageError("A `metric` comes from the trainer's evaluation, and the trainer has no `eval_dataset`.")
    if hasattr(getattr(trainer.optimizer, "optimizer", trainer.optimizer), "eval"):
        raise UsageError("A schedule-free optimizer changes the weights to evaluate them. Use a `score_fn`.")
    with preserved_attributes(trainer, skip=lambda name: name.endswith("dataset")), Patches() as patches:
        patches.set(trainer.state, "log_history", [])
        for event in ("on_log", "on_evaluate", "on_prediction_step"):
            patches.set(trainer.callback_handler, event, lambda args, state, control, *rest, **details: control)
        with aside(trainer.model, seed):
            return trainer.evaluate()
