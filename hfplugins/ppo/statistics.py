"""What `step` returns, under the names of TRL 0.11. Numbers are means over the ranks, and arrays are this rank's."""

import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed import ranks
from . import maths
from .scoring import Rollouts
from .update import Pass, Targets


class Columns:
    """Puts per-token values where TRL 0.11 has them: index t of a padded row belongs to the row's token t + 1."""

    def __init__(self, rollouts: Rollouts, encoder_decoder: bool, pads_left: bool) -> None:
        samples, self._scored = rollouts.samples, rollouts.scored.cpu()
        ends = torch.tensor([len(s.response) + (0 if encoder_decoder else len(s.query)) - 1 for s in samples])
        columns = torch.arange(max(int(ends.max()), 0))
        ends = torch.full_like(ends, len(columns)) if pads_left else ends
        self._places = (columns >= (ends - self._scored.sum(1))[:, None]) & (columns < ends[:, None])

    def __call__(self, values: Tensor, rows: list[int] | slice = slice(None), filler: float = 0.0) -> np.ndarray:
        places = self._places[rows]
        return torch.full(places.shape, filler).masked_scatter(places, values.cpu()[self._scored[rows]]).numpy()


class Clock:
    """The seconds that each part of a step takes."""

    def __init__(self) -> None:
        self._laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        before, self._last = self._last, time.perf_counter()
        self._laps[f"time/ppo/{name}"] = self._last - before

    def times(self) -> dict[str, float]:
        return self._laps | {"time/ppo/total": sum(self._laps.values())}


def summarise(
    rollouts: Rollouts, goal: Targets, passes: list[Pass], all_scores: Tensor, kl_coef: float, columns: Columns
) -> dict[str, Any]:
    """`all_scores` are those of every rank, scaled and clipped."""
    mask = rollouts.mask
    kl_sums = rollouts.kl.where(mask, 0).sum(1)
    log_ratio = (rollouts.logprobs - rollouts.ref_logprobs).where(mask, 0)
    means = {
        "objective/kl": kl_sums.mean(),
        "objective/kl_nonnegative": maths.nonnegative_kl(log_ratio).sum(1).mean(),
        "objective/entropy": -rollouts.logprobs.where(mask, 0).sum(1).mean(),
        "ppo/mean_non_score_reward": -kl_coef * maths.masked_mean(rollouts.kl, mask),
        **{f"ppo/{name}": torch.stack([each.numbers[name] for each in passes]).mean() for name in passes[0].numbers},
    }
    pooled = ranks.total(torch.stack(list(means.values()))) / ranks.count()
    stats: dict[str, Any] = dict(zip(means, pooled.tolist(), strict=True))
    variance = stats["ppo/returns/var"]
    stats |= {
        "objective/kl_coef": kl_coef,
        "objective/kl_dist": kl_sums.cpu().numpy(),
        "objective/logprobs": columns(rollouts.logprobs),
        "objective/ref_logprobs": columns(rollouts.ref_logprobs),
        "ppo/mean_scores": float(all_scores.mean()),
        "ppo/std_scores": spread(all_scores),
        "ppo/policy/advantages": columns(goal.advantages)[[row for each in passes for row in each.rows]].ravel(),
        "ppo/policy/ratio": np.concatenate([columns(each.ratio, each.rows, filler=1.0) for each in passes]).ravel(),
        "ppo/val/var_explained": 1 - stats["ppo/val/error"] / variance if variance else 0.0,
    }
    for name, part in (("queries", "query"), ("responses", "response")):
        own = [len(getattr(sample, part)) for sample in rollouts.samples]
        lengths = torch.tensor(ranks.gather(own), dtype=torch.float32).flatten()
        stats[f"tokens/{name}_len_mean"], stats[f"tokens/{name}_len_std"] = float(lengths.mean()), spread(lengths)
        stats[f"tokens/{name}_dist"] = np.array(own, dtype=np.float32)
    if stats["objective/kl"] < -1:
        warnings.warn(
            f"The KL estimate is {stats['objective/kl']:.2f}. Below -1 it suggests that the responses were not "
            "sampled from the policy as it is scored: look for top-k, top-p, a minimum length or another temperature.",
            stacklevel=3,
        )
    return stats


def spread(values: Tensor) -> float:
    """The unbiased standard deviation, and 0 for a single value."""
    return float(values.std()) if len(values) > 1 else 0.0


def scalars(stats: dict[str, Any]) -> dict[str, float]:
    """Python's numbers, and those of NumPy and torch."""
    return {name: float(v) for name, v in stats.items() if isinstance(v, int | float) or getattr(v, "ndim", 1) == 0}
