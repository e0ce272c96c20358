"""What trackers, callbacks and plugins hear from a trainer that is no `transformers.Trainer`.

One call of `step` is one step, so a plugin may act between steps and not within one.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from ..checkpoints.checkpoint import PluginState, write_result
from ..distributed import ranks
from ..distributed.measuring import measure
from ..distributed.optimizers import reset_moments, scale_steps
from ..distributed.passes import outside_engine
from ..distributed.weights import Shards, Update, Weights
from ..errors import UsageError
from ..integration.final_step import after_rollbacks
from ..integration.hooks import overrides, set_up, unique_names
from ..integration.record import PluginRecord
from ..isolation import Patches, derive_seed, preserved_rng
from ..lm.answering import Answerer
from ..plugin import BaseHost, Host, Plugin
from . import maths
from .config import PPOConfig
from .data import Loader
from .policy import Policy

_WITHIN_A_STEP = ("choose_batches", "before_pass", "adjust_loss", "before_update")


def check_callback(callback: Any) -> None:
    """Refuse a callback, or its class, that cannot run under PPO."""
    cls = callback if isinstance(callback, type) else type(callback)
    if not issubclass(cls, TrainerCallback):
        raise UsageError(f"`callbacks` takes `transformers.TrainerCallback`s; got {cls.__name__}.")
    if issubclass(cls, Plugin) and (hooks := [hook for hook in _WITHIN_A_STEP if overrides(cls, hook)]):
        raise UsageError(
            f"{cls.__name__} acts within the steps of a `transformers.Trainer` (`{hooks[0]}`), and cannot run under "
            "`PPOTrainer`. Plugins that act between steps can, such as AnchorCallback."
        )


def tracker_options(config: PPOConfig) -> dict[str, Any]:
    """The accelerator's `project_kwargs`. It would go on without a tracker that is not installed."""
    if isinstance(name := config.log_with, str) and name not in ("all", *map(str, get_available_trackers())):
        known = name in LOGGER_TYPE_TO_CLASS
        way_out = "Install it." if known else f"Choose from {', '.join(LOGGER_TYPE_TO_CLASS)}."
        raise UsageError(f"`log_with` is {name!r}, which is not an installed tracker. {way_out}")
    if config.project_kwargs.keys() & {"logging_dir", "project_dir"}:
        return config.project_kwargs
    if config.log_with == "tensorboard" and config.output_dir is None:
        raise UsageError("TensorBoard needs a folder. Set `output_dir`, or `project_kwargs={'logging_dir': ...}`.")
    return {**config.project_kwargs, "logging_dir": config.output_dir}


class Events:
    """A trainer's listeners. `state` is what they are told, and `control` what they have asked for."""

    def __init__(
        self, config: PPOConfig, policy: Policy, tokenizer: Any, lr_scheduler: Any, data: Loader | None
    ) -> None:
        self._config, self._policy, self._accelerator = config, policy, policy.engine.accelerator
        self.args = _Arguments(config, self._accelerator)
        self.control = TrainerControl()
        self.state = TrainerState(
            max_steps=self.args.max_steps,
            logging_steps=1,
            save_steps=self.args.save_steps,
            train_batch_size=config.batch_size,
            is_local_process_zero=self._accelerator.is_local_main_process,
            is_world_process_zero=self._accelerator.is_main_process,
        )
        self.tokenizer, self.dataset = tokenizer, data and data.rows
        self.logged_steps = 0  # calls of `log_stats`
        self._handler = CallbackHandler(
            [DefaultFlowCallback], policy.model, tokenizer, policy.engine.optimizer, lr_scheduler
        )
        self._handler.train_dataloader = data
        self._plugins: list[Plugin] = []
        self._hosted: list[tuple[Plugin, Any]] | None = None  # each with its `PPOHost`, once they are set up
        self._training = False
        self._patches = Patches()  # on the optimizer, while training
        self._early_logs: list[dict[str, float]] | None = []  # until every logger has heard that training begins

        settings = self.args.to_dict()
        settings = {"trl_ppo_trainer_config": settings} if config.log_with == "wandb" else settings
        self._accelerator.init_trackers(config.tracker_project_name, settings, config.tracker_kwargs)

    def add(self, callback: Any) -> None:
        check_callback(callback)
        callback = callback() if isinstance(callback, type) else callback
        if isinstance(callback, Plugin):
            if self._hosted is not None:
                raise UsageError(
                    f"Add {type(callback).__name__} before the first `step`, `save_state` or `load_state`."
                )
            if any(callback is other for other in self._plugins):
                raise UsageError("The same plugin object was added to the trainer twice. Add it once.")
            self._plugins.append(callback)
            callback = _Unbound(callback)
        self._handler.callbacks.append(callback)

    def fire(self, event: str, **details: Any) -> None:
        self.control = getattr(self._handler, event)(self.args, self.state, self.control, **details)

    def requested(self, flag: str) -> bool:
        """Whether a callback on any rank has set this flag of `control`."""
        return any(ranks.gather(getattr(self.control, flag)))

    def begin_training(self) -> None:
        """Does nothing once training has begun. A script that calls `step` itself begins with its first call."""
        if not self._training:
            self.set_up_plugins()
            self._training = True
            if self._plugins:
                engine = self._policy.engine
                scale_steps((engine.deepspeed or engine).optimizer, self._lr_scale, self._patches)
            self.fire("on_train_begin")
            waiting, self._early_logs = self._early_logs or [], None
            for logs in waiting:
                self.fire("on_log", logs=logs)

    def _lr_scale(self) -> float:
        return math.prod(factor() for _, host in self._hosted or () for factor in host.lr_scales)

    def end_step(self, loss: float) -> None:
        self.state.global_step += 1
        for plugin, host in self._hosted or ():
            host.step, host.step_loss = self.state.global_step - 1, torch.tensor(loss)
            plugin.after_update(host)
        self.fire("on_step_end")

    def end_training(self) -> None:
        self._patches.close()
        self._training = False
        for plugin, host in self._hosted or ():
            plugin.after_last_step(host)
        for plugin, host in self._hosted or ():
            host.step = after_rollbacks(self.state.log_history, self.state.global_step)
            plugin.adjust_final_weights(host)
        for plugin, host in self._hosted or ():
            plugin.after_training(host)
        self.fire("on_train_end")

    def log(self, numbers: dict[str, float], tracker_step: int, for_wandb: Mapping[str, Any] | None = None) -> None:
        """Send `numbers` to the trackers and the callbacks. wandb takes more than numbers, and counts its own steps."""
        if self._config.log_with == "wandb":
            self._accelerator.log(for_wandb or numbers)
        else:
            self._accelerator.log(numbers, step=tracker_step)
        self.state.log_history.append({**numbers, "step": self.state.global_step})
        if self._early_logs is None or self.state.global_step:
            self.fire("on_log", logs=numbers)
        else:
            self._early_logs.append(numbers)

    def log_stats(self, stats: Mapping[str, Any], batch: Mapping[str, Any], rewards: Any, columns: list[str]) -> None:
        """Log `stats` with the raw rewards of all ranks and, for wandb, a table of the samples."""
        pooled = torch.tensor(ranks.concat(map(float, rewards)))
        logs = {**stats, "env/reward_mean": float(pooled.mean()), "env/reward_std": maths.std(pooled)}
        logs["env/reward_dist"] = pooled.numpy()
        if self._config.log_with == "wandb":
            import wandb

            if absent := [column for column in columns if column not in batch]:
                raise UsageError(f"`columns_to_log` names {absent}, and the batch has {list(batch)}.")
            samples = ranks.concat(zip(*map(batch.get, columns), strict=True))
            rows = [[*sample, reward] for sample, reward in zip(samples, pooled.tolist(), strict=True)]
            logs["game_log"] = wandb.Table(columns=[*columns, "reward"], rows=rows)
        self.logged_steps += 1
        self.log(scalars(logs), self.logged_steps, logs)

    @property
    def plugin_names(self) -> list[str]:
        return unique_names([type(plugin) for plugin in self._plugins])

    def set_up_plugins(self, saved: dict[str, PluginState] | None = None) -> None:
        """Set the plugins up from a checkpoint, or else once, before the first step or save."""
        if self._hosted is not None and saved is None:
            return
        hosted = []
        with preserved_rng([self._policy.device]):
            for plugin, name in zip(self._plugins, self.plugin_names, strict=True):
                host = PPOHost(name, saved[name].tensors if saved else {}, self._policy, self)
                set_up(plugin, host, saved[name].values if saved else None)
                hosted.append((plugin, host))
        self._hosted = hosted

    def plugin_states(self) -> dict[str, PluginState]:
        self.set_up_plugins()
        hosted = self._hosted or ()
        return {host.name: PluginState(plugin.state_dict(), host.record.snapshots) for plugin, host in hosted}


class PPOHost(BaseHost):
    """One plugin's view of a `PPOTrainer`. `Events` keeps `step` and `step_loss` up to date."""

    step = total_steps = 0
    step_loss = torch.zeros(())

    def __init__(self, name: str, saved: dict[str, Shards], policy: Policy, events: Events) -> None:
        self._policy, self._engine, self._events = policy, policy.engine, events
        self.name, self.model = name, policy.model
        self.step, self.total_steps = events.state.global_step, events.state.max_steps
        self.rows_per_step = events.state.train_batch_size * ranks.world_size()
        weight = self._engine.layout.weight
        snapshots = {k: {n: t.to(weight(n).device, copy=True) for n, t in own.items()} for k, own in saved.items()}
        self.record = PluginRecord(snapshots)
        self.lr_scales: list[Callable[[], float]] = []

    def __getattr__(self, name: str) -> Any:
        """Explain a missing member that a `Host` would have."""
        if name in vars(Host) and not hasattr(BaseHost, name):
            way_out = "Pass a `score_fn`." if name == "evaluate" else "Use a `transformers.Trainer`."
            raise UsageError(
                f"The {self.name} plugin needs `host.{name}`, but `PPOTrainer` has no evaluation, batches or loss for "
                f"plugins. {way_out}"
            )
        return object.__getattribute__(self, name)

    @cached_property
    def weights(self) -> Weights:
        return Weights(self._engine.layout, self.record.snapshots, Update(), self._policy.device)

    @cached_property
    def answerer(self) -> Answerer:
        return Answerer(
            self.model,
            self._events.tokenizer,
            device=self._policy.device,
            batch_size=self._events.state.train_batch_size,
            running=self._outside_the_loop,
            training_data=self._events.dataset,
        )

    def log(self, **values: float | Tensor) -> None:
        own = ranks.gather({key: float(value) for key, value in values.items()})
        self.log_now(**{key: sum(each[key] for each in own) / len(own) for key in values})

    def log_now(self, **values: float) -> None:
        self._events.log({f"{self.name}/{key}": value for key, value in values.items()}, self._events.state.global_step)

    def write(self, name: str, content: dict[str, Any]) -> Path:
        return write_result(Path(self._events.args.output_dir, name), content, writes=ranks.rank() == 0)

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed(*key))

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        with self._engine.accelerator.autocast():
            return measure(self.model, self._engine.deepspeed, function, self._seed())

    def reset_optimizer(self) -> None:
        reset_moments((self._engine.deepspeed or self._engine).optimizer)

    def scale_learning_rate(self, factor: Callable[[], float]) -> None:
        self.lr_scales.append(factor)

    def set_reference(self, snapshot: Shards) -> None:
        self._policy.set_reference(snapshot)

    @contextmanager
    def _outside_the_loop(self) -> Iterator[None]:
        with self._engine.accelerator.autocast(), outside_engine(self._engine.deepspeed):
            yield

    def _seed(self, *key: str | int) -> int:
        return derive_seed(self._events.args.seed, self.name, self._events.state.global_step, ranks.rank(), *key)


class _Arguments(TrainingArguments):
    """The `args` of an event. The stock class would set the devices up again, and reset accelerate to do so."""

    def __init__(self, config: PPOConfig, accelerator: Accelerator) -> None:
        self._ppo_config = config
        self.distributed_state = accelerator.state
        self._n_gpu = int(accelerator.device.type != "cpu")
        super().__init__(
            output_dir=config.output_dir or "trainer_output",
            run_name=config.exp_name,
            project=config.tracker_project_name,
            seed=config.seed,
            learning_rate=config.learning_rate,
            per_device_train_batch_size=config.batch_size,
            max_steps=config.max_steps or config.total_ppo_epochs,
            logging_steps=1,
            save_strategy="steps" if config.save_steps else "no",
            save_steps=config.save_steps or 0,
            save_total_limit=config.save_total_limit,
            report_to=[],
        )

    def __post_init__(self) -> None:
        pass

    @property
    def device(self) -> Any:
        return self.distributed_state.device

    def to_dict(self) -> dict[str, Any]:
        """The run's settings, in the types that every logger takes. The trackers' own may hold their credentials."""
        settings = {k: v for k, v in self._ppo_config.to_dict().items() if not k.startswith("tracker_kwargs/")}
        return {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}


class _Unbound:
    """A plugin without the two events through which it would look for a `transformers.Trainer`."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def __getattr__(self, event: str) -> Any:
        return getattr(TrainerCallback() if event in ("on_init_end", "on_train_begin") else self._plugin, event)


def scalars(stats: Mapping[str, Any]) -> dict[str, float]:
    """The entries that are single numbers, of Python, NumPy or torch."""
    return {name: float(v) for name, v in stats.items() if isinstance(v, int | float) or getattr(v, "ndim", 1) == 0}
