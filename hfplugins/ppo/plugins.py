"""Plugins under PPO. One `step` is one step, so they may act between steps and not within one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import PluginState, write_result
from ..distributed import ranks
from ..distributed.measuring import measure
from ..distributed.optimizers import reset_moments
from ..distributed.passes import outside_engine
from ..distributed.reference import AdapterOff, Snapshot
from ..distributed.weights import Shards, Update, Weights
from ..errors import UsageError
from ..integration.hooks import set_up, unique_names
from ..integration.kept import after_rollbacks
from ..isolation import derive_seed, preserved_rng
from ..lm.answering import Answerer
from ..plugin import Plugin

if TYPE_CHECKING:
    from .trainer import PPOTrainer

_WITHIN_A_STEP = ("choose_batches", "before_pass", "adjust_loss", "before_update")


def check_plugin(cls: type) -> None:
    if hook := next((hook for hook in _WITHIN_A_STEP if getattr(cls, hook) is not getattr(Plugin, hook)), None):
        raise UsageError(
            f"{cls.__name__} acts within the steps of a `transformers.Trainer` (`{hook}`), and cannot run under "
            "`PPOTrainer`. Plugins that act between steps can, such as AnchorCallback."
        )


class Plugins:
    """They are set up before the first step or save, or when a checkpoint is loaded."""

    def __init__(self, trainer: "PPOTrainer") -> None:
        self._trainer = trainer
        self._listed: list[Plugin] = []
        self._hosts: list[PPOHost] | None = None

    @property
    def names(self) -> list[str]:
        return unique_names([type(plugin) for plugin in self._listed])

    def add(self, plugin: Plugin) -> None:
        if self._hosts is not None:
            raise UsageError(f"Add {type(plugin).__name__} before the first `step`, `save_state` or `load_state`.")
        if any(plugin is other for other in self._listed):
            raise UsageError("The same plugin object was added to the trainer twice. Add it once.")
        self._listed.append(plugin)

    def open(self, saved: dict[str, PluginState] | None = None) -> None:
        if self._hosts is not None and saved is None:
            return
        trainer, hosts = self._trainer, []
        with preserved_rng([trainer.current_device]):
            for plugin, name in zip(self._listed, self.names, strict=True):
                hosts.append(host := PPOHost(trainer, name, saved[name].tensors if saved else {}))
                set_up(plugin, host, saved[name].values if saved else None)
        self._hosts = hosts

    def after_update(self, loss: float) -> None:
        for plugin, host in self._pairs():
            host.step, host.step_loss = self._trainer.state.global_step - 1, torch.tensor(loss)
            plugin.after_update(host)

    def finish(self) -> None:
        for plugin, host in self._pairs():
            plugin.after_last_step(host)
        for plugin, host in self._pairs():
            host.step = after_rollbacks(self._trainer.state.log_history, self._trainer.state.global_step)
            plugin.adjust_final_weights(host)
        for plugin, host in self._pairs():
            plugin.after_training(host)

    def states(self) -> dict[str, PluginState]:
        self.open()
        return {host.name: PluginState(plugin.state_dict(), host.stored) for plugin, host in self._pairs()}

    def _pairs(self) -> list[tuple[Plugin, Any]]:
        return list(zip(self._listed, self._hosts or (), strict=True))


class PPOHost:
    """The members are described on `Host`."""

    has_eval_strategy = can_grow = False
    accumulation = 1

    def __init__(self, trainer: "PPOTrainer", name: str, saved: dict[str, Shards]) -> None:
        self._trainer, self._engine = trainer, trainer._engine
        self._deepspeed = self._engine.model if self._engine.uses_deepspeed else None
        self.name = name
        self.model: nn.Module = trainer._policy
        self.step, self.total_steps = trainer.state.global_step, trainer.state.max_steps
        self.rows_per_step = trainer.config.batch_size * ranks.count()
        self.step_loss = torch.zeros(())
        weight = self._engine.layout.weight
        self.stored = {k: {n: t.to(weight(n).device, copy=True) for n, t in own.items()} for k, own in saved.items()}

    @cached_property
    def weights(self) -> Weights:
        return Weights(self._engine.layout, self.stored, Update(), self._trainer.current_device)

    @cached_property
    def answerer(self) -> Answerer:
        trainer = self._trainer
        return Answerer(
            self.model,
            trainer.tokenizer,
            device=trainer.current_device,
            batch_size=trainer.config.batch_size,
            running=self._outside_the_loop,
            training_data=trainer.dataset,
        )

    @property
    def tokens(self) -> NoReturn:
        self.side_data()

    def log(self, **values: float | Tensor) -> None:
        own = ranks.gather({key: float(value) for key, value in values.items()})
        self.log_now(**{key: sum(each[key] for each in own) / len(own) for key in values})

    def log_now(self, **values: float) -> None:
        logs, trainer = {f"{self.name}/{key}": value for key, value in values.items()}, self._trainer
        trainer.accelerator.log(logs, step=None if trainer.config.log_with == "wandb" else trainer.state.global_step)
        trainer._events.log(logs)

    def report(self, message: str) -> None:
        ranks.report(f"{self.name}: {message}")

    def write(self, name: str, content: dict[str, Any]) -> Path:
        return write_result(Path(self._trainer._events.args.output_dir, name), content, writes=ranks.index() == 0)

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed(*key))

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        with self._engine.accelerator.autocast():
            return measure(self.model, self._deepspeed, function, self._seed())

    def reset_optimizer(self) -> None:
        reset_moments(self._engine.optimizer if self._deepspeed is None else self._deepspeed.optimizer)

    def set_reference(self, snapshot: Shards) -> None:
        trainer, layout = self._trainer, self._engine.layout
        if isinstance(trainer._reference, AdapterOff):
            trainer._reference = trainer._scorer.reference = Snapshot(trainer.model, self.model, layout)
        trainer._reference.follow(snapshot, layout)

    def evaluate(self) -> dict[str, float]:
        raise UsageError("`PPOTrainer` has no evaluation to take a `metric` from. Pass a `score_fn`.")

    def side_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"The {self.name} plugin needs the batches or the loss of a `transformers.Trainer`.")

    probe = gradient = loss_and_gradient = outputs = squared_gradients = adding = side_data

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        with self._engine.accelerator.autocast(), outside_engine(self._deepspeed):
            yield

    def _seed(self, *key: str | int) -> int:
        return derive_seed(self._trainer.config.seed, self.name, self._trainer.state.global_step, ranks.index(), *key)
