"""`Plugin`, the base class of every method, and `Host`, all that a method sees of its trainer."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from .data.side_data import Batch, SideData
from .distributed.weights import Shards, Weights
from .errors import UsageError
from .lm.activations import Addend, Call, Sites

if TYPE_CHECKING:
    from .integration.tokens import Tokens
    from .lm.answering import Answerer


class Host(Protocol):
    """What a plugin may ask of the trainer. Every rank must make the same calls in the same order.

    `answerer`, `tokens`, `can_grow` and `outputs` serve the built-in methods, and are not public.
    """

    @property
    def model(self) -> nn.Module:
        """The model, without DDP's or DeepSpeed's wrapper."""

    @property
    def weights(self) -> Weights:
        """This rank's share of the trainable weights."""

    @property
    def answerer(self) -> "Answerer":
        """The model's greedy answers to prompts."""

    @property
    def tokens(self) -> "Tokens":
        """The single tokens of a language model's loss."""

    @property
    def step(self) -> int:
        """The optimizer step under way, counted from 0. With the final weights, the steps that they have had."""

    @property
    def total_steps(self) -> int:
        """The number of optimizer steps in the whole run."""

    @property
    def rows_per_step(self) -> int:
        """The rows of a full optimizer step, over all ranks."""

    @property
    def accumulation(self) -> int:
        """A rank's micro-batches in a full optimizer step."""

    @property
    def step_loss(self) -> Tensor:
        """In `after_update`, this rank's loss of the step. Its mean over the ranks is the trainer's `loss`."""

    @property
    def has_eval_strategy(self) -> bool:
        """Whether the trainer evaluates as it trains, and so calls `after_evaluation`."""

    @property
    def can_grow(self) -> bool:
        """Whether the run's length is given in epochs, and so grows by a plugin's `steps_to_add`."""

    def log(self, **values: float | Tensor) -> None:
        """Log `<plugin>/<key>`, averaged over ranks and calls. A `penalty` also counts toward `total_loss`."""

    def log_now(self, **values: float) -> None:
        """Log `<plugin>/<key>` at once, in a line of its own. The values must be the same on every rank."""

    def report(self, message: str) -> None:
        """Tell the user something, once for all ranks."""

    def write(self, name: str, content: dict[str, Any]) -> Path:
        """Write a JSON file to the output folder, once for all ranks, and return its path."""

    def generator(self, *key: str | int, device: torch.device) -> torch.Generator:
        """Randomness that depends only on the seed, the plugin, the step, the global micro-batch and `key`."""

    def side_data(self, dataset: Any, *, name: str = "dataset", max_rows: int | None = None) -> SideData:
        """Prepare a list or `Dataset` of rows for this trainer. `name` labels it, and seeds its shuffle."""

    def probe(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[Call, Tensor]]:
        """The trainer's loss on `batch` and its gradient at each site's output. It changes nothing."""

    def gradient(self, batch: Batch) -> Shards:
        """The gradient of the trainer's loss on each rank's `batch`, averaged over the ranks. It changes nothing."""

    def loss_and_gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, Shards]:
        """Those of all ranks' `batches` as if they were one, so that every label counts alike. It changes nothing."""

    def outputs(self, batch: Batch, sites: Sites) -> tuple[Tensor, int, dict[str, Tensor]]:
        """The loss in eval mode, how many labels it is the mean of, and the sites' outputs. It changes nothing."""

    def squared_gradients(self, data: SideData, names: list[str], *, per_row: bool) -> Shards:
        """The sum, over rows or over evaluation-sized batches, of the squared gradient in eval mode."""

    def adding(self, sites: Sites, addend: Addend) -> AbstractContextManager[None]:
        """A context in which `addend(call, output)` is added to the sites' outputs. Return it from `before_pass`."""

    def measure(self, function: Callable[[nn.Module], float]) -> float:
        """The ranks' mean of `function(model)`, in eval mode and without gradients. It changes nothing."""

    def evaluate(self) -> dict[str, float]:
        """The metrics of the trainer's evaluation. No logger or callback hears of it."""

    def reset_optimizer(self) -> None:
        """Forget the optimizer's moments. Its learning rate and schedule go on."""

    def set_reference(self, snapshot: Shards) -> None:
        """Give the trainer's KL reference these values of the trainable weights."""


class Plugin(TrainerCallback):
    """A callback that can also change batches, activations, the loss and gradients.

    Override the hooks that your method needs; `docs/writing-a-plugin.md` describes them. The stock callback
    events work as usual, except `on_init_end` and `on_train_begin`, through which a plugin binds to its trainer.

    `private_files`, `steps_to_add`, `recover_from_nan` and `objection_to_push` serve the built-in methods, and are
    not public.
    """

    private_files: Sequence[str] = ()  # patterns of files that hold users' texts, and stay out of a push

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for event in ("on_init_end", "on_train_begin"):
            if getattr(cls, event) is not getattr(Plugin, event):
                raise TypeError(f"{cls.__name__} overrides `{event}`, which binds a plugin. Override `setup` instead.")

    def setup(self, host: Host) -> None:
        """Training begins or resumes. Check the settings and take snapshots."""

    def choose_batches(self, host: Host, batches: list[Batch]) -> list[Batch]:
        """A step begins. Return `batches`, or as many other micro-batches to train on instead."""
        return batches

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[Any] | None:
        """A micro-batch is about to run. A context that is returned stays open through its forward and backward."""
        return None

    def adjust_loss(self, host: Host, batch: Batch, loss: Tensor) -> Tensor:
        """Return the loss to train on. The step's loss is the mean of these over micro-batches and ranks."""
        return loss

    def before_update(self, host: Host) -> None:
        """The step's gradient is accumulated and averaged, and not yet clipped."""

    def after_update(self, host: Host) -> None:
        """The optimizer has stepped. Nothing of this step is logged, evaluated or saved yet."""

    def evaluation_metrics(self, host: Host) -> Mapping[str, float]:
        """The trainer evaluates. Return numbers that all ranks share, to join its metrics as `eval_<plugin>/<key>`."""
        return {}

    def after_evaluation(self, host: Host, metrics: Mapping[str, float]) -> None:
        """The training loop has evaluated. This step's checkpoint is not saved yet."""

    def after_last_step(self, host: Host) -> None:
        """The last step is taken, and its checkpoint saved."""

    def adjust_final_weights(self, host: Host) -> None:
        """The best checkpoint is loaded, if the trainer loads one. This is the last chance to change the weights."""

    def after_training(self, host: Host) -> None:
        """The weights are final, and not yet saved or pushed. An error raised here leaves every checkpoint."""

    def steps_to_add(self, host: Host, rest: int) -> int:
        """How many steps on its own rows come before the training data has had `rest` more, in a run of epochs."""
        return 0

    def recover_from_nan(self, host: Host) -> bool:
        """The loss or the weights are not finite. Return True if that is made good, and training can go on."""
        return False

    def objection_to_push(self) -> str | None:
        """Why the present weights must not go to the Hub, as a clause."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """JSON values to save with a checkpoint. Snapshots are saved without being listed."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. It is called after `setup`, on resume only."""

    def attach(self, trainer: Trainer) -> None:
        """Add this plugin to `trainer`, for when the trainer cannot be found among the callers of an event."""
        from .integration.binding import attach  # that module imports this one

        if not isinstance(trainer, Trainer):
            raise UsageError(f"A plugin attaches to a `transformers.Trainer`; got {type(trainer).__name__}.")
        attach(self, trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from .integration.binding import attach_to_caller

        attach_to_caller(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from .integration.binding import begin

        begin(self, state)

    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        from .integration.binding import begin_push

        begin_push(self)


def plugins_of(trainer: Trainer) -> list[Plugin]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, Plugin)]


def set_up(plugin: Plugin, host: Host, saved: dict[str, Any] | None) -> None:
    """With the state that was `saved`, if the run resumes. A state that cannot be saved is refused now."""
    plugin.setup(host)
    if saved is not None:
        plugin.load_state_dict(saved)
    try:
        json.dumps(plugin.state_dict())
    except TypeError as error:
        raise UsageError(
            f"`{type(plugin).__name__}.state_dict` must hold JSON values ({error}). "
            "Turn small tensors into lists. Keep those with a value per weight in `host.weights.keep`."
        ) from error


def plugin_name(cls: type) -> str:
    """A plugin's name in logs, checkpoints and recipes: `random_vaccine` for `RandomVaccineCallback`."""
    stem = re.sub(r"(?<=.)(Callback|Plugin)$", "", cls.__name__)
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", stem).lower()


def unique_names(classes: list[type]) -> list[str]:
    """The names of a trainer's plugins. The second of a kind is `name_2`."""
    names = [plugin_name(cls) for cls in classes]
    return [name if (n := names[:i].count(name)) == 0 else f"{name}_{n + 1}" for i, name in enumerate(names)]
