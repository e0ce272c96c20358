"""Accelerate and DeepSpeed for a training loop of our own: one interface to one process, DDP and ZeRO."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, InitProcessGroupKwargs, PartialState
from torch import Tensor, nn
from transformers.integrations.deepspeed import deepspeed_config, unset_hf_deepspeed_config

from ..errors import NonFiniteError, UsageError
from ..isolation import Patches
from . import ranks
from .layouts import Layout, find_layout
from .limits import check_engine_config, check_own_loop
from .passes import engine_loss_scale
from .quantised import keep_differentiable

_OPTIMIZER_FILE = "optimizer.pt"
_ENGINE_TAG = "deepspeed"


def join_processes(kwargs_handlers: Iterable[Any] | None = None) -> None:
    """Start the process group. Without a GPU, accelerate does so only if it is told to use the CPU.

    An `Accelerator`'s `kwargs_handlers` may hold the group's timeout, which cannot be set afterwards.
    """
    handler = next((each for each in kwargs_handlers or () if isinstance(each, InitProcessGroupKwargs)), None)
    options = handler.to_kwargs() if handler else {}
    PartialState(cpu="LOCAL_RANK" in os.environ and not torch.accelerator.is_available(), **options)


def start_accelerator(**options: Any) -> Accelerator:
    """An accelerator over all launched processes, on a back end that `Engine` can drive."""
    if not torch.accelerator.is_available():  # otherwise the accelerator joins them
        join_processes(options.get("kwargs_handlers"))
    accelerator = Accelerator(**options)
    if (started := int(os.environ.get("WORLD_SIZE", "1"))) != accelerator.num_processes:
        raise UsageError(
            f"{started} processes were started, but each would train alone. Without a GPU, an `Accelerator` that "
            "the script makes before the trainer needs `cpu=True`."
        )
    wants_fsdp = options.get("fsdp_plugin") or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    is_split = accelerator.parallelism_config or accelerator.distributed_type == DistributedType.MEGATRON_LM
    check_own_loop("This trainer", other_backend=bool(wants_fsdp or is_split))
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and accelerator.state.deepspeed_plugin is None:
        raise UsageError("DeepSpeed was asked for, but accelerate's `cpu` setting turns it off. Leave that unset.")
    return accelerator


@contextmanager
def partitioned_on_load(accelerator_options: Mapping[str, Any]) -> Iterator[None]:
    """Honour `zero3_init_flag` before there is an accelerator, so that no rank loads a whole model.

    The flag is that of the `deepspeed_plugin` among the accelerator's options, or else the launcher's.
    """
    plugin = accelerator_options.get("deepspeed_plugin") or accelerator_options.get("deepspeed_plugins")
    if plugin is None and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        plugin = DeepSpeedPlugin()
    with ExitStack() as stack:
        is_set = deepspeed_config() is not None  # by an accelerator that the script has made
        if isinstance(plugin, DeepSpeedPlugin) and plugin.zero3_init_flag and not is_set:
            own, precision = copy.deepcopy(plugin), accelerator_options.get("mixed_precision")
            own.set_mixed_precision(precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no"))
            own.set_deepspeed_weakref()
            stack.callback(unset_hf_deepspeed_config)
        yield


class Engine:
    """A prepared model and its optimizer. Every rank must make the same calls in the same order."""

    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        micro_batch_size: int,
        accumulation: int,
        max_grad_norm: float | None,
    ) -> None:
        self.accelerator = accelerator
        self.module = model
        keep_differentiable(model)
        self._given_optimizer = optimizer
        self._max_grad_norm = max_grad_norm
        self.uses_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        self._accumulation = accumulation
        accelerator.gradient_accumulation_steps = accumulation  # a launcher's variable would win otherwise
        if self.uses_deepspeed:
            _fill_deepspeed_config(accelerator.state.deepspeed_plugin, micro_batch_size, accumulation, max_grad_norm)
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        self.deepspeed = self.model if self.uses_deepspeed else None
        self.layout: Layout = find_layout(model, self.deepspeed)
        self.has_stepped = False  # in this process. A loss scaler may skip every update.

    @property
    def loss_scale(self) -> float:
        """The scale of accelerate's fp16 loss scaler, or 1 without one."""
        return 1.0 if self.accelerator.scaler is None else self.accelerator.scaler.get_scale()

    def prepare_frozen(self, model: nn.Module) -> nn.Module:
        """A model that only runs forward: sharded under ZeRO-3, and else whole on this rank's device."""
        model.requires_grad_(False).eval()
        if not self.uses_deepspeed:
            return self.accelerator.prepare_model(model, evaluation_mode=True)
        if is_placed(model):
            return model
        import deepspeed

        config = copy.deepcopy(self.accelerator.state.deepspeed_plugin.deepspeed_config)
        zero = config["zero_optimization"]
        zero.pop("offload_optimizer", None)
        zero["stage"] = 3 if zero["stage"] == 3 else 0
        return deepspeed.initialize(model=model, config=config)[0]

    def accumulating(self, last: bool) -> AbstractContextManager[object]:
        """The context of one forward and backward pass. The `last` of a window ends in an optimizer step."""
        self.accelerator.gradient_accumulation_steps = self._accumulation  # a new `Accelerator` resets it
        self.accelerator.sync_gradients = last
        return nullcontext() if last or self.uses_deepspeed else self.accelerator.no_sync(self.model)

    def backward(self, loss: Tensor) -> None:
        """Accumulate. After the last pass of a window, clip and step: DeepSpeed does so inside its backward."""

        def checked(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._require_finite_gradient()
            return step(*args, **kwargs)

        if not self.accelerator.sync_gradients:
            self.accelerator.backward(loss)
            return
        scale = self.loss_scale
        with Patches() as patches:
            if self.uses_deepspeed:
                patches.wrap(self.model, "step", checked)
            self.accelerator.backward(loss)
        if not self.uses_deepspeed:
            self._require_finite_gradient()
            if self._max_grad_norm is not None:
                self.accelerator.clip_grad_norm_(self.layout.parameters.values(), self._max_grad_norm)
            self.optimizer.step()
            self.optimizer.zero_grad()
        # A fused optimizer skips within its own step, which accelerate does not see. The scale then falls.
        self.has_stepped |= not self.optimizer.step_was_skipped and self.loss_scale >= scale

    def non_finite_weight(self) -> str | None:
        """The name of a trainable weight that is NaN or infinite on any rank."""
        sums = {name: self.layout.weight(name).sum(dtype=torch.float32) for name in self.layout.parameters}
        return self._first_non_finite(sums)

    def _first_non_finite(self, sums: dict[str, Tensor]) -> str | None:
        finite = torch.stack([each.to(self.accelerator.device) for each in sums.values()]).isfinite().tolist()
        broken = [name for name, fine in zip(sums, finite, strict=True) if not fine]
        return ranks.first(next(iter(broken), None))

    def _require_finite_gradient(self) -> None:
        if self.accelerator.mixed_precision == "fp16" or (self.uses_deepspeed and engine_loss_scale(self.model) != 1):
            return  # the loss scaler skips such a step
        layout = self.layout
        with layout.editing_gradients():
            sums = {name: layout.gradient(name).sum() for name in layout.parameters if layout.has_gradient(name)}
        if name := self._first_non_finite(sums):
            self.module.zero_grad()
            raise NonFiniteError(
                f"The loss is finite, but the gradient of {name} is not, so this update was not taken. Look for a "
                "function in the model that has no gradient at some input, such as the logarithm of a filler of 0."
            )

    def learning_rates(self) -> list[float]:
        """The rate of each parameter group, before any schedule."""
        return [float(group.get("initial_lr", group["lr"])) for group in self._given_optimizer.param_groups]

    def set_learning_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self._given_optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self.follow_learning_rates()

    def follow_learning_rates(self) -> None:
        """Pass the rates on to the optimizer that DeepSpeed steps under offload, which no scheduler knows."""
        if self.uses_deepspeed:
            for given, used in zip(self._given_optimizer.param_groups, self.optimizer.param_groups, strict=False):
                used["lr"] = given["lr"]

    def save_optimizer(self, folder: Path) -> None:
        """Write its state in the libraries' own formats. DeepSpeed's holds the weights too."""
        if self.uses_deepspeed:
            self.model.save_checkpoint(str(folder), _ENGINE_TAG, save_latest=False, exclude_frozen_parameters=True)
        elif ranks.rank() == 0:
            scaler = self.accelerator.scaler
            state = {"optimizer": self.optimizer.state_dict(), "scaler": scaler and scaler.state_dict()}
            torch.save(state, folder / _OPTIMIZER_FILE)

    def load_optimizer(self, folder: Path) -> None:
        name = _ENGINE_TAG if self.uses_deepspeed else _OPTIMIZER_FILE
        if not all(ranks.gather((folder / name).exists())):
            raise UsageError(f"Cannot resume from {folder}: `{name}` is missing. All nodes must see one folder.")
        try:
            if self.uses_deepspeed:
                self.model.load_checkpoint(str(folder), _ENGINE_TAG, load_module_strict=False)
                return
            state = torch.load(folder / name, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
            raise UsageError(f"Cannot resume from {folder}: `{name}` does not load. {error}") from error
        self.optimizer.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def is_placed(model: nn.Module) -> bool:
    """Whether loading has quantised the model or spread it over devices, so that it cannot be moved."""
    return any(
        getattr(module, "is_quantized", False) or len(set(getattr(module, "hf_device_map", {}).values())) > 1
        for module in (model, *model.children())
    )


def set_deepspeed_batches(plugin: Any, micro_batch_size: int, accumulation: int) -> None:
    """Write the trainer's batch sizes over those of DeepSpeed's config."""
    plugin.deepspeed_config.update(
        train_micro_batch_size_per_gpu=micro_batch_size,
        gradient_accumulation_steps=accumulation,
        train_batch_size=micro_batch_size * accumulation * ranks.world_size(),
    )


def _fill_deepspeed_config(plugin: Any, micro_batch_size: int, accumulation: int, max_grad_norm: float | None) -> None:
    """The trainer's settings decide the update, as they do on every other back end."""
    config = plugin.deepspeed_config
    check_engine_config(config)
    wanted: dict[str, float] = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": accumulation,
    }
    if max_grad_norm is not None or config.get("gradient_clipping", "auto") == "auto":
        wanted["gradient_clipping"] = max_grad_norm or 0.0
    for key, value in wanted.items():
        if config.get(key, "auto") not in ("auto", value):
            ranks.report(f"DeepSpeed's `{key}` is {config[key]}. The trainer's own setting, {value}, is used.")
    config.update(wanted)
    set_deepspeed_batches(plugin, micro_batch_size, accumulation)
