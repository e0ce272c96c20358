"""`TrainerCallback` events for a trainer that is no `transformers.Trainer`."""

from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from ..errors import UsageError
from ..plugin import Plugin
from .config import PPOConfig
from .plugins import Plugins, check_plugin


class _Arguments(TrainingArguments):
    """The `args` of an event. The stock class would set the devices up again, and reset accelerate to do so."""

    def __init__(self, config: PPOConfig, accelerator: Accelerator, max_steps: int) -> None:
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
            max_steps=max_steps,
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
        """What loggers record as the run's settings."""
        return plain_settings(self._ppo_config)


def plain_settings(config: PPOConfig) -> dict[str, Any]:
    """Flat, and of the types that every logger takes. The trackers' own options may hold their credentials."""
    settings = {key: value for key, value in config.to_dict().items() if not key.startswith("tracker_kwargs/")}
    return {key: value if isinstance(value, int | float | str) else str(value) for key, value in settings.items()}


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


def check_callback(callback: Any) -> None:
    cls = callback if isinstance(callback, type) else type(callback)
    if issubclass(cls, Plugin):
        check_plugin(cls)
    if not issubclass(cls, TrainerCallback):
        raise UsageError(f"`callbacks` takes `transformers.TrainerCallback`s; got {cls.__name__}.")


class _StockEvents:
    """A plugin without the two events through which it would look for a `transformers.Trainer`."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin

    def __getattr__(self, event: str) -> Any:
        return getattr(TrainerCallback() if event in ("on_init_end", "on_train_begin") else self._plugin, event)


class Events:
    """One call of `step` is one step. `control` holds what the callbacks have asked for."""

    def __init__(self, config: PPOConfig, accelerator: Accelerator, plugins: Plugins, **objects: Any) -> None:
        max_steps = config.max_steps or config.total_ppo_epochs
        self.args = _Arguments(config, accelerator, max_steps)
        self.handler = CallbackHandler([DefaultFlowCallback], **objects)
        self.plugins = plugins
        self.control = TrainerControl()
        self.state = TrainerState(
            max_steps=max_steps,
            logging_steps=1,
            save_steps=config.save_steps or 0,
            train_batch_size=config.batch_size,
            is_local_process_zero=accelerator.is_local_main_process,
            is_world_process_zero=accelerator.is_main_process,
        )
        self._training = False
        self._early_logs: list[dict[str, float]] | None = []  # until every logger has heard that training begins

    def add(self, callback: Any) -> None:
        check_callback(callback)
        callback = callback() if isinstance(callback, type) else callback
        if isinstance(callback, Plugin):
            self.plugins.add(callback)
            callback = _StockEvents(callback)
        self.handler.callbacks.append(callback)

    def fire(self, event: str, **details: Any) -> None:
        self.control = getattr(self.handler, event)(self.args, self.state, self.control, **details)

    def begin(self) -> None:
        """A script that calls `step` itself has no other beginning than its first call."""
        if not self._training:
            self.plugins.open()
            self._training = True
            self.fire("on_train_begin")
            waiting, self._early_logs = self._early_logs or [], None
            for logs in waiting:
                self.fire("on_log", logs=logs)

    def end(self) -> None:
        self.plugins.finish()
        self._training = False
        self.fire("on_train_end")

    def log(self, logs: dict[str, float]) -> None:
        self.state.log_history.append({**logs, "step": self.state.global_step})
        if self._early_logs is None or self.state.global_step:
            self.fire("on_log", logs=logs)
        else:
            self._early_logs.append(logs)
