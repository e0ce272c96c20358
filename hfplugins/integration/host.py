"""What a plugin may ask of its trainer. Every rank must make the same calls in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import write_result
from ..data.side_data import Batch, SideData
from ..distributed import ranks
from ..distributed.measuring import measure
from ..distributed.optimizers import reset_moments, scale_steps
from ..distributed.passes import outside_engine
from ..distributed.weights import Shards, Weights
from ..errors import UsageError
from ..isolation import derive_seed
from ..lm.activations import Addend, Call, Sites
from ..lm.answering import Answerer
from . import evaluation, limits, side_rows
from .distillation import Distillation
from .gradients import Gradients
from .record import PluginRecord
from .run import Run
from .templates import tokenizer_of
from .tokens import Tokens
from .trainers import framework_of
from .unsloth import training_state_kept


class BaseHost(ABC):
    """The part of `Host` that acts between steps, which is all that PPO offers."""

    name: str  # the plugin's, in logs and checkpoints
    model: nn.Module  # without DDP's or DeepSpeed's wrapper
    record: PluginRecord  # which is not public
    rows_per_step: int  # over all ranks
    accumulation = 1  # a rank's micro-batches in a full step
    has_eval_strategy = False  # whether the trainer evaluates as it trains, and so calls `after_evaluation`

    @property
    @abstractmethod
    def weights(self) -> Weights:
        """This rank's shard of the trainable weights."""

    @property
    @abstractmethod
    def answerer(self) -> Answerer:
        """The model's greedy answers to prompts. It is not public."""

    @property
    @abstractmethod
    def step(self) -> int:
        """The optimizer step under way, counted from 0. With the final weights, the steps that they have had."""

    @property
    @abstractmethod
    def total_steps(self) -> int:
        """The number of optimizer steps in the whole run."""

    @property
    @abstractmethod
    def step_loss(self) -> Tensor:
        """In `after_update`, this rank's loss of the step. Its mean over the ranks is the trainer's `loss`."""

    @abstractmethod
    def log(self, **values: float | Tensor) -> None:
        """Log `<plugin>/<key>`, averaged over ranks and calls. A `penalty` also counts toward `total_loss`."""

    @abstractmethod
    def log_now(self, **values: float) -> None:
        """Log `<plugin>/<key>` at once, in a line of its own. The values must be the same on every rank."""

    def report(self, message: str) -> None:
        """Tell the user something, once for all ranks."""
        ranks.report(f"{self.name}: {message}")

    @abstractmethod
    def write(self, name: str, content: dict[str, Any]) -> Path:
        """Write a JSON file to the output folder, once for all ranks, and return its path."""

    @abstractmethod
    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        """Randomness that depends only on the seed, the plugin, the step, the global micro-batch and `key`."""

    @abstractmethod
    def measure(self, function: Callable[[nn.Module], float]) -> float:
        """The ranks' mean of `function(model)`, in eval mode and without gradients."""

    @abstractmethod
    def reset_optimizer(self) -> None:
        """Forget the optimizer's moments. Its learning rate and schedule go on."""

    @abstractmethod
    def scale_learning_rate(self, factor: Callable[[], float]) -> None:
        """Take each step at `factor()` times the schedule's rate. Call it once, in `setup`. It is not public."""

    @abstractmethod
    def set_reference(self, snapshot: Shards) -> None:
        """Give the trainer's KL reference these values of the trainable weights."""


class Host(BaseHost):
    """One plugin's view of a `transformers.Trainer`, which adds batches, losses and gradients to `BaseHost`.

    No pass that it makes leaves a trace in `.grad`, the random state, buffers or the trainer's metrics. Members that
    `docs/writing-a-plugin.md` does not list serve the built-in methods, and may change.
    """

    def __init__(self, run: Run, name: str, record: PluginRecord) -> None:
        self.run, self.name, self.record = run, name, record
        self._trainer = trainer = run.trainer
        self.model = trainer.model
        self.rows_per_step = trainer.get_total_train_batch_size(trainer.args)
        self.accumulation = trainer.args.gradient_accumulation_steps
        self.has_eval_strategy = trainer.args.eval_strategy != "no"
        self.can_grow = framework_of(trainer).counts_epochs()  # by a plugin's `steps_to_add`

    @cached_property
    def weights(self) -> Weights:
        return Weights(self.run.layout, self.record.snapshots, self.run.update, self._trainer.args.device)

    @cached_property
    def answerer(self) -> Answerer:
        trainer = self._trainer
        return Answerer(
            self.model,
            tokenizer_of(trainer),
            device=trainer.args.device,
            batch_size=4 * trainer.args.per_device_eval_batch_size,  # only the last position has logits
            running=self._outside_the_loop,
            training_data=trainer.train_dataset,
            collate=trainer.data_collator,
            rows_seen=self.run.rows_seen,
        )

    @property
    def step(self) -> int:
        return self.run.step

    @property
    def total_steps(self) -> int:
        return self._trainer.state.max_steps

    @property
    def step_loss(self) -> Tensor:
        return self.run.step_loss

    @property
    def logs_step(self) -> bool:
        """Whether a log line may follow this step, so that a costly value is worth measuring."""
        return self.run.logs_after(self.step + 1)

    def log(self, **values: float | Tensor) -> None:
        for key, value in values.items():
            self.run.means.add(f"{self.name}/{key}", value)

    def log_now(self, **values: float) -> None:
        self.run.log_now({f"{self.name}/{key}": value for key, value in values.items()})

    def write(self, name: str, content: dict[str, Any]) -> Path:
        return write_result(Path(self._trainer.args.output_dir, name), content, writes=self._trainer.args.should_save)

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        micro_batch = self.run.micro_batch * ranks.world_size() + ranks.rank()
        seed = derive_seed(self._trainer.args.seed, self.name, self.step, micro_batch, *key)
        return torch.Generator(device).manual_seed(seed)

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        limits.check_scoring(self._trainer, self.name)
        return measure(self.model, self.run.engine, function, self._scoring_seed())

    def reset_optimizer(self) -> None:
        reset_moments((self.run.engine or self._trainer).optimizer)  # with its wrappers, since ZeRO-3 may hold two

    def scale_learning_rate(self, factor: Callable[[], float]) -> None:
        scale_steps((self.run.engine or self._trainer).optimizer, factor, self.run.patches)

    def set_reference(self, snapshot: Shards) -> None:
        self.run.references.set(snapshot)

    def evaluate(self) -> dict[str, float]:
        """The metrics of the trainer's evaluation. No logger or callback hears of it."""
        limits.check_scoring(self._trainer, self.name)
        if self._trainer.eval_dataset is not None:
            return evaluation.evaluate_silently(self._trainer, self._scoring_seed())
        if not (metrics := self.run.plugin_metrics()):
            raise UsageError("A `metric` comes from the trainer's evaluation, and the trainer has no `eval_dataset`.")
        return metrics

    def side_data(self, dataset: Any, *, name: str = "dataset", max_rows: int | None = None) -> SideData:
        """Prepare a list or `Dataset` of rows for this trainer. `name` labels it, and seeds its shuffle."""
        args = self._trainer.args
        seed = derive_seed(args.seed if args.data_seed is None else args.data_seed, self.name, name)
        data = side_rows.prepare(self._trainer, dataset, name, max_rows, seed)
        self.record.add_side_data(name, dataset, max_rows, data.collate([0]))
        return data

    def probe(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[Call, Tensor]]:
        """The trainer's loss on `batch` and its gradient at each site's output."""
        return self.run.losses.probe(batch, sites)

    def adding(self, sites: Sites, addend: Addend) -> AbstractContextManager[None]:
        """A context in which `addend(call, output)` is added to the sites' outputs. Return it from `before_pass`."""
        return self.run.losses.activations.adding(sites, addend)

    def gradient(self, batch: Batch) -> Shards:
        """The gradient of the trainer's loss on each rank's `batch`, averaged over the ranks."""
        return Gradients(self.run.losses, self.run.layout).mean([batch], [1.0])[1]

    def loss_and_gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, Shards]:
        """The loss and gradient of all ranks' `batches` as if they were one, so that every label counts alike."""
        counts = list(map(self.run.losses.num_items, batches))
        mean = sum(ranks.gather(sum(counts))) / ranks.world_size()
        return Gradients(self.run.losses, self.run.layout).mean(batches, [count / mean for count in counts])

    def squared_gradients(self, data: SideData, names: list[str], *, per_row: bool) -> Shards:
        """The sum, over rows or over evaluation-sized batches, of the squared gradient in eval mode."""
        return Gradients(self.run.losses, self.run.layout).squared(data, names, per_row)

    def outputs(self, batch: Batch, sites: Sites) -> tuple[Tensor, int, dict[str, Tensor]]:
        """The loss in eval mode, how many labels it is the mean of, and the sites' outputs."""
        loss, outputs = self.run.losses.outputs(batch, sites)
        return loss, self.run.losses.num_items(batch), outputs

    @cached_property
    def tokens(self) -> Tokens:
        """The single tokens of a language model's loss."""
        return Tokens(self.run, self.name)

    @cached_property
    def distillation(self) -> Distillation:
        """For learning from the model's own text."""
        return Distillation(self.run, self.weights)

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        run = self.run
        with (
            self._trainer.accelerator.autocast(),
            outside_engine(run.engine),
            run.losses.activations.uncompiled(),
            training_state_kept(self.model),
            framework_of(self._trainer).generating(),
        ):
            yield

    def _scoring_seed(self) -> int:
        return derive_seed(self._trainer.args.seed, self.name, self._trainer.state.global_step, ranks.rank())
