"""The trainer's choice of its best checkpoint, where plugins give the metric or replace the weights."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from transformers import Trainer

from ..distributed import ranks
from ..isolation import Patches
from .final_step import RESTORED
from .logs import lower_is_better


def choose_best(trainer: Trainer, patches: Patches, measuring: Collection[str]) -> None:
    """Of equally good checkpoints the latest wins, if the metric is from one of the `measuring` plugins.

    Such a metric is a rate that training should hold, not raise. The stock rule would keep the first checkpoint.
    """
    args, state = trainer.args, trainer.state
    metric = (args.metric_for_best_model or "").removeprefix("eval_")
    is_ours = metric.partition("/")[0] in measuring
    if is_ours and args.greater_is_better and lower_is_better(metric):  # the trainer's default, but for a loss
        patches.set(args, "greater_is_better", False)
        ranks.report(f"The best checkpoint is the one with the lowest `{metric}`.")

    def ties(metrics: Mapping[str, float]) -> bool:
        return is_ours and metrics.get(f"eval_{metric}") == state.best_metric

    def determine(original: Callable[..., bool], metrics: dict[str, float], trial: Any) -> bool:
        if _rolled_back_since_evaluation(state.log_history):  # the checkpoint would not hold what was evaluated
            return False
        if ties(metrics):
            state.best_metric = None
        return original(metrics=metrics, trial=trial)

    def on_evaluate(original: Callable[..., Any], *events: Any, **details: Any) -> Any:
        """A rate that holds does not use up early stopping's patience, unless there is nothing to hold."""
        with Patches() as during:
            if ties(details.get("metrics") or events[3]) and (state.best_metric or not args.greater_is_better):
                during.set(state, "best_metric", None)
            return original(*events, **details)

    patches.wrap(trainer, "_determine_best_metric", determine)
    if is_ours:
        patches.wrap(trainer.callback_handler, "on_evaluate", on_evaluate)


def _rolled_back_since_evaluation(log_history: list[dict[str, float]]) -> bool:
    for line in reversed(log_history):
        if any(key.endswith(RESTORED) for key in line):
            return True
        if any(key.startswith("eval_") for key in line):
            break
    return False
