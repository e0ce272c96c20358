"""The trainer's loss: on a common scale for training, and without a trace for probes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import Trainer

from ..compat import loss_is_accumulated, shifts_labels
from ..data.side_data import Batch
from ..distributed import ranks
from ..distributed.passes import engine_loss_scale, is_sharded, outside_engine
from ..errors import UsageError
from ..isolation import Patches, eval_mode, preserved_attributes, preserved_buffers, preserved_rng
from ..lm.activations import Activations, Call, Sites
from ..lm.rows import IGNORE
from .limits import generates, is_trl
from .recomputation import Recomputation
from .trainers import framework_of

T = TypeVar("T")


class SupervisedBatch(dict[str, Any]):
    """Labelled tokens for a trainer whose own loss is of another kind. They take the model's language loss."""


class OwnLoss(dict[str, Any]):
    """Stands in for a batch whose loss is its `function` of the model."""


class Weightless(dict[str, Any]):
    """A batch that must not be learnt from. It still runs, to keep pace with the other ranks."""


@dataclass
class Pass:
    """The micro-batch under way, with the other arguments of its `compute_loss` call."""

    batch: Batch
    arguments: dict[str, Any]


class Losses:
    """The trainer's own `compute_loss`, taken before it is wrapped, so that nothing here reaches a plugin's hooks."""

    def __init__(self, trainer: Trainer, engine: Any | None) -> None:
        self.trainer = trainer
        self.activations = Activations(trainer.model, trainer.model_wrapped)
        self.current: Pass | None = None
        self._engine = engine
        self._compute_loss = trainer.compute_loss
        self._with_buffers = [module for module in trainer.model.modules() if module._buffers]
        self._devices = {trainer.args.device, *(parameter.device for parameter in trainer.model.parameters())}
        self._recomputation = Recomputation(trainer.model, self._devices)

    @property
    def is_stock(self) -> bool:
        """Whether the loss is the model's own or one of TRL's."""
        library = getattr(self._compute_loss, "__module__", "").partition(".")[0]
        return library in ("transformers", "trl") and self.trainer.compute_loss_func is None

    @property
    def is_half_precision(self) -> bool:
        args, halves = self.trainer.args, (torch.float16, torch.bfloat16)
        return args.bf16 or args.fp16 or any(p.dtype in halves for p in self.trainer.model.parameters())

    @cached_property
    def _has_fused_head(self) -> bool:
        """Whether the model can give its loss without the full logits. GRPO's head could, but has a temperature."""
        return is_trl(self.trainer, "DPOTrainer") and hasattr(import_module("trl.trainer.utils"), "add_fused_lm_head")

    def compute(self, model: nn.Module, batch: Batch, **arguments: Any) -> Any:
        """What `compute_loss` returns."""
        if isinstance(batch, OwnLoss):
            return batch["function"](model) / self.mean_factor(arguments)
        if isinstance(batch, Weightless):
            result = self._compute_loss(model, batch, **arguments)
            return (result[0] * 0, *result[1:]) if isinstance(result, tuple) else result * 0
        if not isinstance(batch, SupervisedBatch):
            return self._compute_loss(model, batch, **arguments)
        outputs = model(**batch, use_cache=False, **({"fused_lm_head": True} if self._has_fused_head else {}))
        loss = outputs.loss / self.mean_factor(arguments)
        return (loss, outputs) if arguments.get("return_outputs") else loss

    def mean_factor(self, arguments: dict[str, Any]) -> int:
        """Scales what `compute_loss` returns so that the step's loss is the mean over micro-batches and ranks."""
        is_accumulated = loss_is_accumulated(self.trainer, arguments.get("num_items_in_batch"))
        return self.trainer.current_gradient_accumulation_steps if is_accumulated else 1

    def loss_scale(self) -> float:
        """What fp16 training multiplies the loss by before backward."""
        if self._engine is not None:
            return engine_loss_scale(self._engine)
        scaler = self.trainer.accelerator.scaler
        return float(scaler.get_scale()) if scaler is not None else 1.0

    def rng_preserved(self) -> AbstractContextManager[None]:
        return preserved_rng(self._devices)

    @contextmanager
    def probing(self, batch: Batch, *, backward: bool = True) -> Iterator[Callable[[], Tensor]]:
        """Yield a function that computes the loss. Differentiate inside this context, with `autograd.grad` only.

        The micro-batch under way gets the loss that it will train on. Any other batch stands alone.
        """
        trainer = self.trainer
        if self.current is not None and getattr(trainer.args, "activation_offloading", False):
            raise UsageError(
                "TRL's `activation_offloading` expects one backward pass per micro-batch, and a plugin's probe is "
                "another. Turn it off; `activation_checkpointing` works."
            )
        with ExitStack() as stack:
            stack.enter_context(self.rng_preserved())
            stack.enter_context(preserved_attributes(trainer, skip=lambda name: name.endswith("dataset")))
            stack.enter_context(preserved_buffers(self._with_buffers))
            stack.enter_context(self.activations.uncompiled())
            stack.enter_context(torch.enable_grad())
            patches = stack.enter_context(Patches())
            patches.set(trainer, "log", lambda *args, **kwargs: None)
            framework_of(trainer).mute_metrics(patches)
            if backward:
                self._recomputation.arrange(patches)
            ours = self.current if self.current and self.current.batch is batch else self._alone(batch, patches)

            def loss() -> Tensor:
                with trainer.compute_loss_context_manager(), outside_engine(self._engine):
                    value = self.compute(trainer.model, copy.copy(ours.batch), **ours.arguments)
                self._recomputation.check(value)
                return value * self.mean_factor(ours.arguments)

            yield loss

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode, in which the loss is the rows' alone. TRL would add the router's by a setting of its own."""
        with eval_mode(self.trainer.model, differentiable=True), Patches() as patches:
            patches.set(self.trainer, "aux_loss_enabled", False)
            yield

    def eval_loss(self, batch: Batch) -> Tensor:
        """The loss in eval mode, without gradients."""
        with self.evaluating(), self.probing(batch, backward=False) as compute, torch.no_grad():
            loss = compute()
        torch.clear_autocast_cache()  # of weights that may be swapped
        return loss

    def outputs(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[str, Tensor]]:
        found: dict[str, Tensor] = {}

        def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if name not in found:  # a reference pass comes later
                found[name] = (output[0] if isinstance(output, tuple) else output).clone()

        with ExitStack() as hooks:
            for name, module in sites.items():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            return self.eval_loss(batch), found

    def num_items(self, batch: Batch) -> int:
        """How many labels the batch's mean loss is over, or else how many rows."""
        labels = batch.get("labels")
        if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
            return len(next(iter(batch.values())))
        return int((labels[:, int(shifts_labels(self.trainer)) :] != IGNORE).sum())

    def _alone(self, batch: Batch, patches: Patches) -> Pass:
        trainer = self.trainer
        patches.set(trainer, "current_gradient_accumulation_steps", 1)
        patches.set(trainer.args, "average_tokens_across_devices", False)
        for gather in ("gather", "gather_for_metrics"):  # the other ranks' batches may have other sizes
            patches.set(trainer.accelerator, gather, lambda value, **kwargs: value)
        prepare = (
            trainer._prepare_input if generates(trainer) or isinstance(batch, OwnLoss) else trainer._prepare_inputs
        )
        batch = prepare(copy.copy(batch))
        return Pass(batch, {"num_items_in_batch": trainer._get_num_items_in_batch([batch], trainer.args.device)})

    def without_overflow(self, attempt: Callable[[float], tuple[T, Sequence[Tensor]]]) -> T:
        """Call `attempt(loss scale)`, which returns a result and tensors that must be finite for it to count.

        fp16 training skips a step whose scale was too high. A probe cannot, so all ranks try a lower one.
        """
        scale = self.loss_scale()
        while True:
            result, tensors = attempt(scale)
            if scale <= 1 or all(ranks.gather(self._are_finite(tensors))):
                return result
            scale = max(1.0, scale / 16)

    def _are_finite(self, tensors: Sequence[Tensor]) -> bool:
        flags = [tensor.isfinite().all().to(self.trainer.args.device) for tensor in tensors]
        return not flags or bool(torch.stack(flags).all())

    def probe(self, batch: Batch, sites: Sites) -> tuple[Tensor, dict[Call, Tensor]]:
        def attempt(scale: float) -> tuple[tuple[Tensor, dict[Call, Tensor]], list[Tensor]]:
            zeros: dict[Call, Tensor] = {}

            def zero(call: Call, output: Tensor) -> Tensor:
                if call not in zeros:
                    with torch.enable_grad():
                        zeros[call] = output.new_zeros((), requires_grad=True).expand_as(output)
                return zeros[call]

            with self.probing(batch) as compute, self.activations.adding(sites, zero), self._frozen():
                loss = compute()
                found = torch.autograd.grad(loss * scale, list(zeros.values()), allow_unused=True) if zeros else ()
            gradients = {call: unscaled(g, scale) for call, g in zip(zeros, found, strict=True) if g is not None}
            return (loss.detach(), gradients), list(gradients.values())

        return self._recomputation.sparingly(partial(self.without_overflow, attempt))

    @cached_property
    def _freezable(self) -> list[Tensor]:
        """A reference pass may thaw an adapter between a layer's pass and its recomputation, but not the head."""
        trainer, model = self.trainer, self.trainer.model
        if is_sharded(model):
            return []
        if self.is_stock and (not is_trl(trainer) or is_trl(trainer, "SFTTrainer")):
            return list(model.parameters())
        head = getattr(model, "get_output_embeddings", lambda: None)()
        return [head.weight] if type(head) is nn.Linear else []

    def _frozen(self) -> ExitStack:
        """Or a pass would save the inputs of the weights, and a fused head would compute its weight's gradient."""
        stack = ExitStack()
        for weight in self._freezable:
            if weight.requires_grad and weight.is_leaf:
                stack.callback(weight.requires_grad_(False).requires_grad_)
        return stack


def unscaled(gradient: Tensor, scale: float) -> Tensor:
    return gradient if scale == 1 else gradient.float() / scale
