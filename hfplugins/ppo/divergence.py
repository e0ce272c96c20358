"""Stopping a run whose numbers are no longer finite, before anything of it is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..distributed import ranks
from ..distributed.engine import Engine
from ..errors import NonFiniteError, UsageError
from ..isolation import eval_mode, preserved_rng
from .samples import Sample
from .scoring import Scorer

_LEAST_LOSS_SCALE = 2**-10  # a gradient that still overflows is not finite at any scale
_WAY_OUT = "Lower `learning_rate`, or set `max_grad_norm`."


class Divergence:
    """Every rank must make the same calls, and all raise together."""

    def __init__(self, engine: Engine, scorer: Scorer) -> None:
        self._engine, self._scorer = engine, scorer
        self.checkpoint: Path | None = None  # the last that was saved or loaded
        self.samples: list[Sample] = []  # a mini-batch of the last step

    @contextmanager
    def naming(self, step: int) -> Iterator[None]:
        """Add to an error the step, counted from 1, and where the run can go on from."""
        try:
            yield
        except UsageError as error:
            saved = f"The last good checkpoint is {self.checkpoint}." if self.checkpoint else "There is no checkpoint."
            kind = NonFiniteError if isinstance(error, NonFiniteError) else UsageError
            raise kind(f"{error} This was step {step}. {saved}").with_traceback(
                error.__traceback__
            ) from error.__cause__

    def check_weights(self) -> None:
        layout, accelerator = self._engine.layout, self._engine.accelerator
        sums = [layout.weight(name).sum(dtype=torch.float32).to(accelerator.device) for name in layout.parameters]
        finite = torch.stack(sums).isfinite().tolist()
        broken = [name for name, fine in zip(layout.parameters, finite, strict=True) if not fine]
        if name := next((names[0] for names in ranks.gather(broken) if names), None):
            raise NonFiniteError(f"The weight {name} is no longer finite. {_WAY_OUT}")
        if accelerator.scaler is not None and accelerator.scaler.get_scale() < _LEAST_LOSS_SCALE:
            raise NonFiniteError("The gradient is not finite at any loss scale, so nothing trains. Avoid fp16.")

    def check_outputs(self) -> None:
        """Finite weights can still overflow, which otherwise shows only in the step after they are saved."""
        self.check_weights()
        if not self.samples:
            return
        with preserved_rng([self._engine.accelerator.device]), eval_mode(self._engine.module):
            rollouts = self._scorer.rollouts(self.samples)
        if not all(ranks.gather(bool((rollouts.logprobs + rollouts.values)[rollouts.mask].isfinite().all()))):
            raise NonFiniteError(f"The policy's outputs are no longer finite. {_WAY_OUT}")
