"""Forward passes: the log-probabilities and values of response tokens, as [samples, response tokens]."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..distributed import ranks
from ..distributed.reference import Reference
from ..isolation import Patches
from . import maths
from .batches import Batch, Batcher
from .config import PPOConfig
from .samples import Sample


@dataclass(frozen=True)
class Rollouts:
    """A step's samples under the policy that made them. Every tensor is 0 beyond a sample's last token."""

    samples: list[Sample]
    scored: Tensor  # where a sample has a token
    mask: Tensor  # where that token is trained on
    logprobs: Tensor
    ref_logprobs: Tensor
    values: Tensor
    kl: Tensor


class Scorer:
    def __init__(
        self, config: PPOConfig, policy: nn.Module, reference: Reference, batcher: Batcher, device: torch.device
    ) -> None:
        self._config = config
        self._policy = policy
        self.reference = reference
        self._batcher = batcher
        self._device = device

    @torch.no_grad()
    def rollouts(self, samples: list[Sample]) -> Rollouts:
        """Run policy and reference, a mini-batch at a time."""
        size, kind = self._config.mini_batch_size, self._config.kl_penalty
        batches = list(map(self._batcher, ranks.groups(samples, size)))
        parts = []
        for batch in batches:
            log_p, logprobs, values = self._run(self._policy, batch)
            if kind != "full":
                del log_p  # it has a row per token and a column per word, and the reference's comes next
            with self.reference.active():
                ref_log_p, ref_logprobs, _ = self._run(self.reference.prepared, batch)
            kl = maths.full_kl(log_p, ref_log_p) if kind == "full" else maths.sampled_kl(logprobs - ref_logprobs, kind)
            del ref_log_p
            parts.append(torch.stack([logprobs, ref_logprobs, values, kl]))
        lengths = torch.tensor([len(sample.mask) for sample in samples], device=self._device)
        scored = torch.arange(max(int(lengths.max()), 1), device=self._device) < lengths[:, None]
        mask = _spread(torch.cat([sample.mask for sample in samples]).to(self._device), scored)
        return Rollouts(samples, scored, mask, *(_spread(flat, scored) for flat in torch.cat(parts, dim=1)))

    def current(self, samples: Sequence[Sample], scored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The policy's log-probabilities and values, with their graph, and its entropy."""
        with _checkpointing(self._policy):
            log_p, logprobs, values = self._run(self._policy, self._batcher(samples))
        return _spread(logprobs, scored), _spread(values, scored), _spread(maths.entropy(log_p.detach()), scored)

    def _run(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """For each scored token: the whole distribution, the token's own log-probability, and the value before it."""
        inputs = send_to_device({**batch.inputs, "_slots": batch.slots}, self._device)
        logits, _, values = model(**inputs, use_cache=False)
        logits, temperature = logits.to(self._device), self._config.temperature
        log_p = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        return log_p, log_p.gather(1, batch.targets.to(self._device)[:, None])[:, 0], values.to(self._device).float()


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
