"""Constrained SFT (Qi et al. 2024, arXiv 2406.05946): keep the first tokens of a response near the aligned model's."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed import ranks
from ..errors import UsageError, check_number
from ..lm.rows import IGNORE
from ..plugin import Host, Plugin


class ConstrainedSFTCallback(Plugin):
    """Constrained SFT keeps the first tokens of each response near the starting model's. It needs no alignment data.

    The loss of response token t is `2 / beta_t * softplus(beta_t * D_t)`, with `D_t = log p_start - log p`. Its
    gradient is that of the usual loss times `2 * sigmoid(beta_t * D_t)`, which is how it is applied.

    Args:
        betas: For the first, second and further tokens of a response. The last holds for all other tokens. A
            larger beta holds a token more tightly, and 0 leaves its loss as it is.
    """

    def __init__(self, betas: Sequence[float] = (0.5, 2.0, 2.0, 2.0, 2.0, 0.1)) -> None:
        if not isinstance(betas, list | tuple) or not betas:
            raise UsageError(f"`betas` must be a list of numbers, for the first tokens and the rest; got {betas!r}.")
        self.betas = [check_number("betas", beta) for beta in betas]

    def setup(self, host: Host) -> None:
        batches = host.tokens.sampled_batches()  # which refuses a trainer without a supervised loss
        self._checked = any(self.betas) and self._check_responses(host, batches)
        self._start = host.weights.snapshot("start", fp32=False)
        if not any(self.betas):
            host.report("`betas` are 0, so training is not changed.")

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[None] | None:
        if not any(self.betas):
            return None
        labelled = host.tokens.labels(batch) != IGNORE
        self._checked = self._checked or self._check_responses(host, [batch])
        positions = _positions(host.tokens.response_starts(batch), last=len(self.betas) - 1)
        betas = torch.tensor(self.betas, device=labelled.device)[positions]
        start = host.tokens.log_probs(batch, within=partial(host.weights.swapped, self._start))

        def weigh(log_probs: Tensor) -> Tensor:
            drop, own = start - log_probs, labelled.to(start.device)
            weights = 2 * torch.sigmoid(betas.to(start.device) * drop)
            count = own.sum().clamp(min=1)
            host.log(token_weight=(weights * own).sum() / count, log_ratio=-drop.sum() / count)
            return weights

        return host.tokens.weighted(batch, weigh)

    def _check_responses(self, host: Host, batches: Iterable[Batch]) -> bool:
        """Refuse batches of which none has a response. False if there were none to look at."""
        seen = found = False
        for batch in batches:
            seen, found = True, bool(host.tokens.response_starts(batch).any())
            if found:
                break
        seen, found = map(any, zip(*ranks.gather((seen, found)), strict=True))
        if seen and not found:
            raise UsageError(
                "Constrained SFT holds the first tokens of each response, and no response can be found in the training "
                "rows: they are not in the chat template, and their labels cover the prompt. Train on `messages`, or "
                "on `prompt` and `completion` with `completion_only_loss`, or set each prompt's labels to -100."
            )
        return seen


def _positions(starts: Tensor, last: int) -> Tensor:
    """Each token's distance from the latest start of a response, up to `last`, which is also that of a prompt's."""
    places = torch.arange(starts.size(1), device=starts.device)
    latest = torch.where(starts, places, -last).cummax(1).values
    return (places - latest).clamp(max=last)
