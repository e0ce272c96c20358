"""The state of one `train()`, which the seam keeps up to date and the plugins' hosts read."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer

from ..data.side_data import Batch
from ..distributed.layouts import Layout, find_layout
from ..distributed.optimizers import innermost
from ..distributed.weights import Update
from ..isolation import Patches
from ..lm.training_data import SAMPLED_ROWS
from .logs import Means
from .losses import Losses
from .references import References


class Run:
    """`patches` holds every change to the trainer, and closing it undoes them all.

    Args:
        plugin_metrics: Gives what the plugins add to an evaluation.
    """

    def __init__(self, trainer: Trainer, plugin_metrics: Callable[[], dict[str, float]]) -> None:
        self.trainer = trainer
        self.plugin_metrics = plugin_metrics
        self.engine = trainer.model_wrapped if trainer.is_deepspeed_enabled else None
        self.patches = Patches()
        self.losses = Losses(trainer, self.engine)
        self.means = Means()
        self.logs_at_will = False  # whether a callback has asked for a line that the arguments do not foretell
        self.update = Update()
        self.step = trainer.state.global_step
        self.batches: list[Batch] = []  # the step's, as they were drawn
        self.micro_batch = 0
        self.step_loss = torch.zeros((), device=trainer.args.device)
        self.rows_seen: list[Any] = []  # the first of a stream, which may not be read again
        self._early_logs: list[dict[str, float]] | None = []  # until every logger has heard that training begins

    @cached_property
    def layout(self) -> Layout:
        """Found on first use, since a plugin that leaves the weights alone works under any."""
        return find_layout(self.trainer.model, self.engine)

    @cached_property
    def references(self) -> References:
        return References(self.trainer, self.layout, self.patches)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return innermost(self.trainer.optimizer if self.engine is None else self.engine.optimizer)

    @property
    def gradients(self) -> list[Tensor]:
        """This rank's shards, in `before_update`."""
        return [self.layout.gradient(name) for name in self.layout.parameters if self.layout.has_gradient(name)]

    def logs_after(self, steps: int) -> bool:
        """Whether a log line may follow so many steps."""
        args = self.trainer.args
        if args.logging_strategy == "steps" and steps % self.trainer.state.logging_steps == 0:
            return True
        return self.logs_at_will or args.logging_strategy == "epoch" or (args.logging_first_step and steps == 1)

    def note_rows(self, batch: Any) -> None:
        if isinstance(self.trainer.train_dataset, IterableDataset) and len(self.rows_seen) < SAMPLED_ROWS:
            if isinstance(batch, Mapping):
                self.rows_seen += ({"input_ids": tokens.tolist()} for tokens in batch.get("input_ids", ()))
            elif isinstance(batch, list):  # GRPO's prompts
                self.rows_seen += batch

    def skip_update(self, patches: Patches) -> None:
        """In `before_update`, leave the weights and the optimizer's moments as they are until `patches` closes."""
        if self.engine is None and self.trainer.accelerator.scaler is not None:
            self.gradients[0].fill_(torch.nan)  # the scaler holds the optimizer's own `step`, and skips for this
            return
        for gradient in self.gradients:  # only some of DeepSpeed's optimizers look for such values
            gradient.zero_()
        patches.wrap(self.optimizer, "step", lambda *args, **kwargs: None)

    def log_now(self, logs: dict[str, float]) -> None:
        if self._early_logs is not None:
            self._early_logs.append(logs)
            return
        trainer, due = self.trainer, self.trainer.control.should_log
        Trainer.log(trainer, logs)  # TRL's own `log` would empty its running means into this line
        trainer.control.should_log = due

    def flush_logs(self) -> None:
        waiting, self._early_logs = self._early_logs or [], None
        for logs in waiting:
            self.log_now(logs)
