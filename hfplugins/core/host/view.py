"""`Host` for `transformers.Trainer`: one plugin's view of the seam."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from .. import ranks
from ..activations import Addend, Call, Sites
from ..isolation import derive_seed
from ..measuring import measure
from ..optimizers import reset_moments
from ..side_data import Batch, SideData
from ..weights import Shards, Weights
from . import evaluation, limits, side_rows
from .gradients import Gradients

if TYPE_CHECKING:
    from .seam import Seam


class TrainerHost:
    """The members are described on `Host`."""

    def __init__(self, seam: "Seam", name: str, stored: dict[str, Shards]) -> None:
        self.name = name
        self.stored = stored
        self._seam = seam
        self._trainer = seam.trainer

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @cached_property
    def weights(self) -> Weights:
        return Weights(self._seam.layout, self.stored, self._seam.update, self._trainer.args.device)

    @property
    def step(self) -> int:
        return self._seam.step

    @property
    def total_steps(self) -> int:
        return self._trainer.state.max_steps

    @property
    def rows_per_step(self) -> int:
        return self._trainer.get_total_train_batch_size(self._trainer.args)

    @property
    def step_loss(self) -> Tensor:
        return self._seam.step_loss

    @property
    def has_eval_strategy(self) -> bool:
        return self._trainer.args.eval_strategy != "no"

    def log(self, **values: float | Tensor) -> None:
        for key, value in values.items():
            self._seam.means.add(f"{self.name}/{key}", value)

    def log_now(self, **values: float) -> None:
        trainer, due = self._trainer, self._trainer.control.should_log
        # TRL's own `log` would empty its running means into this line.
        Trainer.log(trainer, {f"{self.name}/{key}": value for key, value in values.items()})
        trainer.control.should_log = due

    def report(self, message: str) -> None:
        ranks.report(f"{self.name}: {message}")

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        micro_batch = self._seam.micro_batch * ranks.count() + ranks.index()
        seed = derive_seed(self._trainer.args.seed, self.name, self.step, micro_batch, *key)
        return torch.Generator(device).manual_seed(seed)

    def side_data(self, dataset: Any, *, name: str = "dataset", max_rows: int | None = None) -> SideData:
        args = self._trainer.args
        seed = derive_seed(args.seed if args.data_seed is None else args.data_seed, self.name, name)
        return side_rows.prepare(self._trainer, dataset, name, max_rows, seed)

    def probe(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[Call, Tensor]]:
        return self._seam.losses.probe(batch, sites)

    def gradient(self, batch: Batch) -> Shards:
        return Gradients(self._seam.losses, self._seam.layout).mean(batch)

    def squared_gradients(self, data: SideData, names: list[str], *, per_row: bool) -> Shards:
        return Gradients(self._seam.losses, self._seam.layout).squared(data, names, per_row)

    def adding(self, sites: Sites, addend: Addend) -> AbstractContextManager[None]:
        return self._seam.losses.activations.adding(sites, addend)

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        limits.check_scoring(self._trainer, self.name)
        return measure(self.model, self._seam.engine, function, self._scoring_seed())

    def evaluate(self) -> dict[str, float]:
        limits.check_scoring(self._trainer, self.name)
        return evaluation.unseen(self._trainer, self._scoring_seed())

    def reset_optimizer(self) -> None:
        engine = self._seam.engine
        reset_moments(self._trainer.optimizer if engine is None else engine.optimizer)

    def set_reference(self, snapshot: Shards) -> None:
        self._seam.references.set(snapshot)

    def _scoring_seed(self) -> int:
        return derive_seed(self._trainer.args.seed, self.name, self._trainer.state.global_step, ranks.index())
