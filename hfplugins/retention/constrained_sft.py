"""Constrained SFT (Qi et al. 2024, arXiv 2406.05946): keep the first tokens of a response near the aligned model's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..core.errors import UsageError, check_number
from ..core.plugin import Host, Plugin
from ..core.rows import IGNORE
from ..core.side_data import Batch


class ConstrainedSFTCallback(Plugin):
    """Use while fine-tuning an aligned model. It needs no alignment data.

    The loss of response token t is `2 / beta_t * softplus(beta_t * D_t)`, with `D_t = log p_start - log p`. Its
    gradient is that of the usual loss times `2 * sigmoid(beta_t * D_t)`, which is how it is applied.

    Args:
        betas: For the first, second and further tokens of a response. The last holds for all later ones. A larger
            beta holds a token more tightly, and 0 leaves its loss as it is.
    """

    def __init__(self, betas: Sequence[float] = (0.5, 2.0, 2.0, 2.0, 2.0, 0.1)) -> None:
        if not isinstance(betas, list | tuple) or not betas:
            raise UsageError(f"`betas` must be a list of numbers, for the first tokens and the rest; got {betas!r}.")
        self.betas = [check_number("betas", beta) for beta in betas]

    def setup(self, host: Host) -> None:
        host.tokens  # noqa: B018 - which refuses a trainer without a supervised loss
        self._start = host.weights.snapshot("start")
        self._labels_seen = False
        if not any(self.betas):
            host.report("`betas` are 0, so training is not changed.")

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[None] | None:
        if not any(self.betas):
            return None
        labelled = host.tokens.labels(batch) != IGNORE
        self._check_first_labels(host, labelled)
        betas = torch.tensor(self.betas, device=labelled.device)[_positions(labelled).clamp(0, len(self.betas) - 1)]
        with host.weights.swapped(self._start):
            start = host.tokens.log_probs(batch)

        def weigh(log_probs: Tensor) -> Tensor:
            drop, own = start - log_probs, labelled.to(start.device)
            weights = 2 * torch.sigmoid(betas.to(start.device) * drop)
            count = own.sum().clamp(min=1)
            host.log(token_weight=(weights * own).sum() / count, log_ratio=-drop.sum() / count)
            return weights

        return host.tokens.weighted(batch, weigh)

    def _check_first_labels(self, host: Host, labelled: Tensor) -> None:
        has_encoder = getattr(host.model.config, "is_encoder_decoder", False)
        if not self._labels_seen and labelled[:, 0].all() and not has_encoder:
            host.report(
                "the labels begin at each row's start, so `betas` hold the first tokens of the prompt and not of the "
                "response. Train on completions only, as with `completion_only_loss` or `assistant_only_loss`."
            )
        self._labels_seen = True


def _positions(labelled: Tensor) -> Tensor:
    """Each token's place in its run of labelled ones, from 0. So every turn and packed row starts anew."""
    counts = labelled.cumsum(1)
    return counts - counts.masked_fill(labelled, 0).cummax(1).values - 1
