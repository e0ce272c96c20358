"""The loss on fixed alignment rows, and how far their attention outputs have moved since the start."""

from torch import Tensor

from ..compat import attention_mask
from ..data.side_data import Batch, SideData
from ..distributed import ranks
from ..distributed.module_names import Targets
from ..distributed.weights import Shards
from ..errors import UsageError
from ..lm.activations import Sites, find_sites
from ..lm.rows import IGNORE
from ..plugin import Host


def loss_and_drift(host: Host, data: SideData, start: Shards, target_modules: Targets) -> dict[str, float]:
    """The starting outputs are computed again for each batch, since keeping them would take gigabytes."""
    sites, totals = find_sites(host.model, target_modules), [0.0] * 4
    moved = bool(host.weights.squared_distance(start) != 0)
    for batch, counts in data.batches():
        loss, labels, now = host.outputs(batch, sites)
        if not now:
            raise UsageError(f"None of the watched modules (such as {next(iter(sites))}) ran. Pass `target_modules`.")
        drift = _squared_shift(host, batch, sites, start, now) if moved else 0.0
        own = (float(loss) * labels, labels, drift, int(attention_mask(batch).sum()))
        totals = [total + value for total, value in zip(totals, own, strict=True)] if counts else totals
    losses, labels, drifts, tokens = map(sum, zip(*ranks.gather(totals), strict=True))
    return {"alignment_loss": losses / labels, "embedding_drift": drifts / tokens}


def _squared_shift(host: Host, batch: Batch, sites: Sites, start: Shards, now: dict[str, Tensor]) -> float:
    with host.weights.swapped(start):
        before = host.outputs(batch, sites)[2]
    total, has_decoder = 0.0, getattr(getattr(host.model, "config", None), "is_encoder_decoder", False)
    for site in (site for site in now if site in before):
        squares = (now[site].float() - before[site].float()).square().sum(-1)
        mask = batch["labels"] != IGNORE if has_decoder and "decoder" in site else attention_mask(batch)
        if squares.ndim == 2 and mask.ndim == 2 and squares.size(1) > mask.size(1):
            squares = squares[:, -mask.size(1) :]  # after any virtual tokens
        if squares.numel() != mask.numel():
            raise UsageError(f"The output of {site} is not a vector for each token. Pass other `target_modules`.")
        total += float(squares.flatten()[mask.flatten().to(squares.device)].sum())
    return total
