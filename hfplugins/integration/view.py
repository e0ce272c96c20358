"""`Host` for `transformers.Trainer`: one plugin's view of the seam."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import write_result
from ..data.side_data import Batch, SideData, check_unchanged, digest_of
from ..distributed import ranks
from ..distributed.measuring import measure
from ..distributed.optimizers import reset_moments
from ..distributed.passes import outside_engine
from ..distributed.weights import Shards, Weights
from ..errors import UsageError
from ..isolation import derive_seed
from ..lm.activations import Addend, Call, Sites
from ..lm.answering import Answerer
from . import evaluation, limits, side_rows
from .gradients import Gradients
from .tokens import Tokens

if TYPE_CHECKING:
    from .seam import Seam


class TrainerHost:
    """The members are described on `Host`."""

    def __init__(self, seam: "Seam", name: str, stored: dict[str, Shards]) -> None:
        self.name = name
        self.stored = stored
        self.digests: dict[str, list[str]] = {}  # of the side data that `setup` prepared, by name
        self._is_set_up = False
        self._seam = seam
        self._trainer = seam.trainer

    @property
    def model(self) -> nn.Module:
        return self._trainer.model

    @cached_property
    def weights(self) -> Weights:
        return Weights(self._seam.layout, self.stored, self._seam.update, self._trainer.args.device)

    @cached_property
    def answerer(self) -> Answerer:
        trainer = self._trainer
        return Answerer(
            self.model,
            side_rows.tokenizer_of(trainer),
            device=trainer.args.device,
            batch_size=4 * trainer.args.per_device_eval_batch_size,  # only the last position has logits
            running=self._outside_the_loop,
            training_data=trainer.train_dataset,
            collate=trainer.data_collator,
        )

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self._seam.losses, self.name)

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
    def accumulation(self) -> int:
        return self._trainer.args.gradient_accumulation_steps

    @property
    def step_loss(self) -> Tensor:
        return self._seam.step_loss

    @property
    def has_eval_strategy(self) -> bool:
        return self._trainer.args.eval_strategy != "no"

    @property
    def can_grow(self) -> bool:
        return self._trainer.args.max_steps < 0

    def log(self, **values: float | Tensor) -> None:
        for key, value in values.items():
            self._seam.means.add(f"{self.name}/{key}", value)

    def log_now(self, **values: float) -> None:
        self._seam.log_now({f"{self.name}/{key}": value for key, value in values.items()})

    def report(self, message: str) -> None:
        ranks.report(f"{self.name}: {message}")

    def write(self, name: str, content: dict[str, Any]) -> Path:
        return write_result(Path(self._trainer.args.output_dir, name), content, writes=self._trainer.args.should_save)

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        micro_batch = self._seam.micro_batch * ranks.count() + ranks.index()
        seed = derive_seed(self._trainer.args.seed, self.name, self.step, micro_batch, *key)
        return torch.Generator(device).manual_seed(seed)

    def side_data(self, dataset: Any, *, name: str = "dataset", max_rows: int | None = None) -> SideData:
        args = self._trainer.args
        seed = derive_seed(args.seed if args.data_seed is None else args.data_seed, self.name, name)
        data = side_rows.prepare(self._trainer, dataset, name, max_rows, seed)
        if not self._is_set_up:  # later rows may be made as the run goes
            self.digests.setdefault(name, []).append(digest_of(dataset, max_rows))
        return data

    def finish_setup(self, saved_digests: dict[str, list[str]]) -> None:
        """Refuse side data that is not the checkpoint's. A resumed `setup` may prepare only some of it."""
        for name, saved in saved_digests.items():
            for digest in self.digests.get(name, ()):
                check_unchanged(name, digest if digest in saved else saved[0], digest)
        self.digests, self._is_set_up = self.digests | saved_digests, True

    def probe(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[Call, Tensor]]:
        return self._seam.losses.probe(batch, sites)

    def gradient(self, batch: Batch) -> Shards:
        return Gradients(self._seam.losses, self._seam.layout).mean([batch], [1.0])[1]

    def loss_and_gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, Shards]:
        counts = list(map(self._seam.losses.terms, batches))
        mean = sum(ranks.gather(sum(counts))) / ranks.count()
        return Gradients(self._seam.losses, self._seam.layout).mean(batches, [count / mean for count in counts])

    def outputs(self, batch: Batch, sites: Sites) -> tuple[Tensor, int, dict[str, Tensor]]:
        loss, outputs = self._seam.losses.outputs(batch, sites)
        return loss, self._seam.losses.terms(batch), outputs

    def squared_gradients(self, data: SideData, names: list[str], *, per_row: bool) -> Shards:
        return Gradients(self._seam.losses, self._seam.layout).squared(data, names, per_row)

    def adding(self, sites: Sites, addend: Addend) -> AbstractContextManager[None]:
        return self._seam.losses.activations.adding(sites, addend)

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        limits.check_scoring(self._trainer, self.name)
        return measure(self.model, self._seam.engine, function, self._scoring_seed())

    def evaluate(self) -> dict[str, float]:
        limits.check_scoring(self._trainer, self.name)
        if self._trainer.eval_dataset is not None:
            return evaluation.unseen(self._trainer, self._scoring_seed())
        if not (metrics := self._seam.evaluation_metrics()):
            raise UsageError("A `metric` comes from the trainer's evaluation, and the trainer has no `eval_dataset`.")
        return metrics

    def reset_optimizer(self) -> None:
        engine = self._seam.engine
        reset_moments(self._trainer.optimizer if engine is None else engine.optimizer)

    def set_reference(self, snapshot: Shards) -> None:
        self._seam.references.set(snapshot)

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        seam = self._seam
        with self._trainer.accelerator.autocast(), outside_engine(seam.engine), seam.losses.activations.uncompiled():
            yield

    def _scoring_seed(self) -> int:
        return derive_seed(self._trainer.args.seed, self.name, self._trainer.state.global_step, ranks.index())
