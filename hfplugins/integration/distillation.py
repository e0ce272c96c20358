"""What a method needs of its trainer to learn from the model's own text."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from ..data.side_data import Batch
from ..distributed import ranks
from ..distributed.weights import Weights
from .drawn_rows import sampled_batches
from .gradients import Gradients, progress_bar
from .limits import generates
from .run import Run


class Distillation:
    def __init__(self, run: Run, weights: Weights) -> None:
        self._run, self._weights, args = run, weights, run.trainer.args
        self.seed: int = args.seed
        self.training_data: Any = run.trainer.train_dataset
        self.is_on_policy = generates(run.trainer)  # then it trains on the model's answers, and not on its rows'
        self.has_reward = hasattr(run.trainer, "reward_funcs")
        self.runs_rows_together = getattr(args, "packing", False) and getattr(args, "packing_strategy", "") == "wrapped"
        self.precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"

    def progress(self, title: str, rows: int) -> tqdm:
        return progress_bar(self._run.trainer, title, rows)

    def sampled_batches(self, most: int) -> Iterator[Batch]:
        return sampled_batches(self._run.trainer, most)

    def add_gradient(self, passes: Sequence[tuple[Batch, float]]) -> Tensor:
        """In `before_update`, add the gradient of the batches' weighted losses in eval mode, and return their sum.

        Both are summed over the ranks, which must each give equally many.
        """
        batches, weights = [batch for batch, _ in passes], [weight * ranks.world_size() for _, weight in passes]
        gradients, add = Gradients(self._run.losses, self._run.layout), self._weights.add_to_gradient
        add({})  # which may wait for the other ranks, and so must not first happen in the middle of a pass
        with self._run.losses.evaluating():
            return gradients.hand_over(batches, weights, add)
