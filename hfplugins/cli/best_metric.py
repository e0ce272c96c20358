"""A misnamed `metric_for_best_model`: found before step one where that is safe, else at the first evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers import Trainer, TrainerCallback

from ..errors import UsageError
from ..integration.evaluation import CannotEvaluate, evaluate_silently
from ..isolation import Patches
from ..messages import listed


def check_best_metric(trainer: Trainer) -> None:
    """Call it when the trainer has its plugins, whose metrics exist only once training has begun."""
    name = str(trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
    if name != "loss" and trainer.args.eval_strategy != "no":
        trainer.add_callback(_TrialEvaluation(trainer, name))


@contextmanager
def explaining_best_metric() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        if error.args and str(error.args[0]).startswith("The `metric_for_best_model`"):
            raise UsageError(error.args[0]) from error
        raise


class _TrialEvaluation(TrainerCallback):
    def __init__(self, trainer: Trainer, name: str) -> None:
        self._trainer, self._name = trainer, name

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        rows, count = self._trainer.eval_dataset, args.eval_batch_size * args.world_size
        with Patches() as patches, suppress(CannotEvaluate):
            few = rows.take(min(count, len(rows)) if hasattr(rows, "__len__") else count)
            patches.set(self._trainer, "eval_dataset", few)
            names = [
                key.removeprefix("eval_")
                for key in evaluate_silently(self._trainer, args.seed)
                if key.startswith("eval_")
            ]
            if self._name not in names:
                raise UsageError(f"`metric_for_best_model` is `{self._name}`, and the evaluation has {listed(names)}.")
