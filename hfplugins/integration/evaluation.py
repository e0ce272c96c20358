"""The trainer's evaluation: run for a plugin, and with plugins' numbers among its metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from ..distributed.measuring import isolated_eval
from ..errors import UsageError
from ..isolation import Patches, preserved_attributes

Metrics = dict[str, float]


class CannotEvaluate(UsageError):
    """An evaluation would leave a trace."""


def evaluate_silently(trainer: Trainer, seed: int) -> Metrics:
    """An evaluation that early stopping and the loggers do not hear of, as it may be of weights that are undone."""
    if hasattr(getattr(trainer.optimizer, "optimizer", trainer.optimizer), "eval"):
        raise CannotEvaluate("A schedule-free optimizer changes the weights to evaluate them. Use a `score_fn`.")
    with preserved_attributes(trainer, skip=lambda name: name.endswith("dataset")), Patches() as patches:
        patches.set(trainer.state, "log_history", [])
        for event in ("on_log", "on_evaluate", "on_prediction_step"):
            patches.set(trainer.callback_handler, event, lambda args, state, control, *rest, **details: control)
        with isolated_eval(trainer.model, seed, router_loss=True):  # as the loop's own evaluations have it
            return trainer.evaluate()


def add_metrics(trainer: Trainer, patches: Patches, more: Callable[[], Metrics]) -> None:
    """Before they are logged or any callback sees them, and once for all of several datasets."""
    running: list[bool] = []

    def evaluate(original: Callable[..., Metrics], *args: Any, **kwargs: Any) -> Metrics:
        if running:
            return original(*args, **kwargs)
        metrics = more()
        with Patches() as during:
            running.append(True)
            during.callback(running.clear)
            during.wrap(trainer, "log", partial(_joining, [metrics], "logs", 0))
            during.wrap(trainer.callback_handler, "on_evaluate", partial(_joining, [metrics], "metrics", 3))
            return original(*args, **kwargs) | metrics

    patches.wrap(trainer, "evaluate", evaluate)


def _joining(due: list[Metrics], name: str, place: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if due:
        (kwargs[name] if name in kwargs else args[place]).update(due.pop())
    return original(*args, **kwargs)
