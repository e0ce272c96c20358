"""The policy and its frozen reference, prepared for the back end, and their forward passes over samples."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend, send_to_device
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..distributed import ranks
from ..distributed.engine import Engine
from ..distributed.parameters import gathered, is_partitioned
from ..distributed.precision import train_in_fp32
from ..distributed.reference import AdapterOff, Reference, Snapshot
from ..distributed.weights import Shards
from ..errors import NonFiniteError, UsageError
from ..isolation import Patches, eval_mode, preserved_rng
from ..lm.adapters import rewrites_base, rewrites_weights
from ..lm.last_layer import last_layer_at
from . import maths
from .config import PPOConfig
from .models import ModelWithValueHead, backbone, create_reference_model
from .samples import Batch, Batcher, Sample
from .shortcuts import fused_gelu, log_softmax_at, sparse_lookup

DIVERGED = "Lower `learning_rate`, or set `max_grad_norm`."
_LEAST_LOSS_SCALE = 2**-10  # a gradient that still overflows is not finite at any scale

Outputs = tuple[Tensor, Tensor, Tensor]  # the policy's log-probabilities and values, with their graph, and its entropy


@dataclass(frozen=True)
class Rollouts:
    """Samples under the policy that made them. Tensors are [samples, response tokens], and 0 beyond a last token."""

    samples: list[Sample]
    scored: Tensor  # where a sample has a token
    mask: Tensor  # where that token is trained on
    logprobs: Tensor
    ref_logprobs: Tensor
    values: Tensor
    kl: Tensor


class Policy:
    """`model` with its engine and its reference. Every rank must make the same calls, and all raise together."""

    def __init__(
        self,
        config: PPOConfig,
        accelerator: Accelerator,
        model: ModelWithValueHead,
        ref_model: ModelWithValueHead | None,
        optimizer: torch.optim.Optimizer | None,
        batcher: Batcher,
        num_shared_layers: int | None,
    ) -> None:
        self._config, self._batcher = config, batcher
        self.model, self.device = model, accelerator.device
        self._is_compiled = accelerator.state.dynamo_plugin.backend != DynamoBackend.NO
        if accelerator.state.deepspeed_plugin is None:  # DeepSpeed keeps fp32 weights of its own
            train_in_fp32(model, optimizer, autocast=accelerator.native_amp)
        if ref_model is None and not model.is_peft_model:
            ref_model = create_reference_model(model, num_shared_layers)
        elif num_shared_layers is not None:
            warnings.warn("`num_shared_layers` is ignored beside a `ref_model` or an adapter.", stacklevel=3)
        if config.gradient_checkpointing:
            model.gradient_checkpointing_enable()
        self.engine = Engine(
            accelerator,
            model.eval(),
            optimizer or self._adam(),
            micro_batch_size=config.mini_batch_size,
            accumulation=config.gradient_accumulation_steps,
            max_grad_norm=config.max_grad_norm,
        )
        self.reference = (
            Reference(self.engine.prepare_frozen(ref_model), ref_model) if ref_model else self._adapter_reference()
        )
        self._recent: list[Sample] = []  # a mini-batch of the last step

    @property
    def ref_model(self) -> nn.Module | None:
        """The reference, if it is a model of its own."""
        return None if self.reference.module is self.model else self.reference.prepared

    def updating(self) -> AbstractContextManager[object]:
        """The context of a step's passes, forward and backward."""
        return nullcontext() if self._is_compiled else fused_gelu(self.model, self.reference.module)

    def rollouts(self, samples: list[Sample], mini_batches: list[list[int]]) -> tuple[Rollouts, Outputs | None]:
        """The samples under policy and reference. An output that would make the loss NaN is an error.

        The weights do not change before the first mini-batch trains, so its pass serves as its `forward` too. Not
        under ZeRO-3, where nothing may gather the weights between a pass and its backward.
        """
        self.engine.model.eval()
        self.reference.prepared.eval()
        with self.engine.accumulating(last=self._config.gradient_accumulation_steps == 1):
            rollouts, first = self._score(samples, mini_batches, keeps_first=not is_partitioned(self.model))
        with ranks.failing_together():
            _require_finite(rollouts)
        self._recent = samples[: self._config.mini_batch_size]
        return rollouts, first

    def forward(self, samples: list[Sample], scored: Tensor) -> Outputs:
        return _outputs(*self._run(self.engine.model, self.model, self._batcher(samples)), scored)

    def set_reference(self, snapshot: Shards) -> None:
        """Give the reference these values of the trainable weights."""
        if isinstance(self.reference, AdapterOff):
            self.reference = Snapshot(self.engine.model, self.model, self.engine.layout)
        self.reference.follow(snapshot, self.engine.layout)

    def check_weights(self) -> None:
        """Raise if the run has diverged."""
        if name := self.engine.non_finite_weight():
            raise NonFiniteError(f"The weight {name} is no longer finite. {DIVERGED}")
        if self.engine.loss_scale < _LEAST_LOSS_SCALE:
            raise NonFiniteError("The gradient is not finite at any loss scale, so nothing trains. Avoid fp16.")

    def check_outputs(self) -> None:
        """Raise also if finite weights overflow, which would otherwise show only in the step after they are saved."""
        self.check_weights()
        if not self._recent:
            return
        with preserved_rng([self.device]), eval_mode(self.model):
            rollouts, _ = self._score(self._recent, [list(range(len(self._recent)))], keeps_first=False)
        if not all(ranks.gather(bool((rollouts.logprobs + rollouts.values)[rollouts.mask].isfinite().all()))):
            raise NonFiniteError(f"The policy's outputs are no longer finite. {DIVERGED}")

    @torch.no_grad()
    def _score(
        self, samples: list[Sample], mini_batches: list[list[int]], *, keeps_first: bool
    ) -> tuple[Rollouts, Outputs | None]:
        """The pass that keeps its graph comes last, since the reference may be swapped into the same weights."""
        lengths = torch.tensor([len(sample.mask) for sample in samples])
        scored = (torch.arange(max(int(lengths.max()), 1)) < lengths[:, None]).to(self.device)
        mask = _spread(torch.cat([sample.mask for sample in samples]).to(self.device), scored)
        kind, table, first = self._config.kl_penalty, torch.zeros(4, *scored.shape, device=self.device), None
        for rows in reversed(mini_batches):
            batch, own = self._batcher([samples[row] for row in rows]), scored[rows]
            with self.reference.active():
                ref_log_p, ref_logprobs, _ = self._run(self.reference.prepared, self.reference.module, batch)
            if kind != "full":
                del ref_log_p  # it is [tokens, vocabulary], and the policy's comes next
            with torch.set_grad_enabled(keeps := keeps_first and rows is mini_batches[0]):
                log_p, logprobs, values = self._run(self.engine.model, self.model, batch)
                first = _outputs(log_p, logprobs, values, own) if keeps else None
            kl = maths.full_kl(log_p, ref_log_p) if kind == "full" else maths.sampled_kl(logprobs - ref_logprobs, kind)
            del log_p
            table[:, rows] = torch.stack([_spread(flat, own) for flat in (logprobs, ref_logprobs, values, kl)])
        return Rollouts(samples, scored, mask, *table), first

    def _run(self, prepared: nn.Module, model: Any, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each scored token: the whole distribution, the token's own log-probability, and the value before it."""
        inputs = send_to_device({**batch.inputs, "scored_slots": batch.slots}, self.device)
        with ExitStack() as stack:
            if torch.is_grad_enabled():
                stack.enter_context(_checkpointing(model))
            if not self._is_compiled:  # each pass would be compiled anew
                stack.enter_context(last_layer_at(backbone(model), batch.slots.unique()))
                stack.enter_context(sparse_lookup(backbone(model)))
            logits, _, values = prepared(**inputs, use_cache=False)
        logits, temperature = logits.to(self.device), self._config.temperature
        logits = logits if temperature == 1 else logits / temperature
        return *log_softmax_at(logits, batch.targets.to(self.device)), values.to(self.device).float()

    def _adam(self) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not all(parameter.is_floating_point() for parameter in parameters):
            raise UsageError("Quantised weights cannot train. Add an adapter with `peft_config`.")
        return torch.optim.Adam(parameters, lr=self._config.learning_rate, fused=self.device.type in ("cpu", "cuda"))

    def _adapter_reference(self) -> Reference:
        """By default the policy as it starts. The adapter is switched off only where that gives the model asked for."""
        engine, peft_model, asked = self.engine, self.model.pretrained_model, self._config.reference
        adapters = peft_model.peft_config.values()
        inside = re.compile(rf"^v_head\.|\.{re.escape(peft_model.active_adapter)}\b")
        outside = next((name for name in engine.layout.parameters if not inside.search(name)), None)
        is_trained = _has_nonzero_lora(self.model)
        if asked == "base" and any(map(rewrites_weights, adapters)):
            warnings.warn(
                "The adapter has changed the weights under it, so switching it off does not give the base. The "
                "reference is the model as it starts, which is the base if the adapter is new. For a trained one, "
                "pass the base as `ref_model`.",
                stacklevel=4,
            )
        elif asked == "base" and outside and is_trained:
            raise UsageError(
                f"{outside} trains and is no part of the adapter, so the model with its adapter off would not stay as "
                'it is. Set `reference="initial"`, or pass a `ref_model`.'
            )
        is_new_lora = not is_trained and all(adapter.peft_type == "LORA" for adapter in adapters)
        wants_base = asked == "base" or (asked is None and is_new_lora)
        if wants_base and not outside and not rewrites_base(peft_model):
            return AdapterOff(engine.model, self.model, peft_model)
        return Snapshot(engine.model, self.model, engine.layout)


def check_optimizer(model: ModelWithValueHead, optimizer: Any, lr_scheduler: Any) -> None:
    """Refuse what would leave the policy as it is."""
    trainable = {id(parameter) for parameter in model.pretrained_model.parameters() if parameter.requires_grad}
    if not trainable:
        raise UsageError(
            "Only the value head would train: the policy is frozen. Load an adapter with `is_trainable=True`."
        )
    if optimizer is not None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        way_out = "Build it from `model.parameters()`."
        if not held & trainable:
            raise UsageError(f"`optimizer` holds none of the policy's trainable weights. {way_out}")
        if any(p.requires_grad and id(p) not in held for p in model.v_head.parameters()):
            warnings.warn(f"`optimizer` does not hold the value head, which will not learn. {way_out}", stacklevel=3)
    if lr_scheduler is not None and getattr(lr_scheduler, "optimizer", None) is not (optimizer or object()):
        raise UsageError("`lr_scheduler` would change nothing: pass the optimizer that it was built on as `optimizer`.")


def check_reference(model: ModelWithValueHead, ref_model: Any) -> None:
    """Refuse a `ref_model` that the KL cannot be measured from."""
    if ref_model is None:
        return
    if not isinstance(ref_model, ModelWithValueHead) or ref_model.is_encoder_decoder != model.is_encoder_decoder:
        raise UsageError(f"`ref_model` must be None or an {type(model).__name__}; got {type(ref_model).__name__}.")
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    if any(id(parameter) in trained for parameter in ref_model.parameters()):
        raise UsageError(
            "`ref_model` shares weights with `model`, so it would train along and the KL would stay 0. "
            "Pass None, or `create_reference_model(model)`."
        )
    if len({each.config.get_text_config(decoder=True).vocab_size for each in (model, ref_model)}) > 1:
        raise UsageError("`model` and `ref_model` have vocabularies of different sizes. Resize both or neither.")


def _has_nonzero_lora(model: nn.Module) -> bool:
    """LoRA starts with B at zero, or A for an embedding."""
    factors = [p for name, p in model.named_parameters() if ".lora_B." in name or ".lora_embedding_A." in name]
    with gathered(factors):
        return any(torch.any(factor) for factor in factors)


def _require_finite(rollouts: Rollouts) -> None:
    outputs = {
        "the policy's log-probability": rollouts.logprobs,
        "the value": rollouts.values,
        "the reference's log-probability": rollouts.ref_logprobs,
        "the KL": rollouts.kl,
    }
    for name, tensor in outputs.items():
        if len(places := (~tensor.isfinite() & rollouts.mask).nonzero()):
            sample, token = places[0].tolist()
            raise UsageError(
                f"Sample {sample}: {name} is {float(tensor[sample, token])} at scored token {token}. The weights "
                "were not changed. Check the side inputs, and that the model does not overflow in its dtype."
            )


def _outputs(log_p: Tensor, logprobs: Tensor, values: Tensor, scored: Tensor) -> Outputs:
    return _spread(logprobs, scored), _spread(values, scored), _spread(maths.entropy(log_p), scored)


def _spread(flat: Tensor, scored: Tensor) -> Tensor:
    return flat.new_zeros(scored.shape).masked_scatter(scored, flat)


@contextmanager
def _checkpointing(model: nn.Module) -> Iterator[None]:
    """Layers recompute their activations only in train mode, which would also turn their dropout on."""

    def recomputed(checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args)

    with Patches() as patches:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                patches.wrap(layer, "forward", partial(recomputed, layer._gradient_checkpointing_func))
        yield
