"""What PPO carries from one step to the next: the KL coefficient and the moments of the scores."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .config import PPOConfig

_EPSILON = torch.finfo(torch.float32).eps


@dataclass
class KLController:
    """Steers `value` toward a KL of `target` (Ziegler et al. 2019). Without a target it stays fixed."""

    value: float
    target: float | None
    horizon: float

    def update(self, current: float, n_steps: int) -> None:
        """`n_steps` is the number of samples that `current` was measured on."""
        if self.target is not None:
            self.value *= 1 + min(max(current / self.target - 1, -0.2), 0.2) * n_steps / self.horizon


@dataclass
class RunningMoments:
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared distances from the mean
    count: int = 0

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1))

    def merged(self, scores: list[float]) -> "RunningMoments":
        mean, count = math.fsum(scores) / len(scores), self.count + len(scores)
        shift = mean - self.mean
        squares = math.fsum((score - mean) ** 2 for score in scores) + shift**2 * self.count * len(scores) / count
        return RunningMoments(self.mean + shift * len(scores) / count, self.squares + squares, count)


def scaled_scores(scores: Tensor, moments: RunningMoments, config: PPOConfig) -> Tensor:
    """Centre, scale and clip, as far as `config` asks. Scores that differ only by rounding are not divided."""
    if config.use_score_scaling:
        if config.use_score_norm:
            scores = scores - moments.mean
        if moments.std > _EPSILON * max(1.0, abs(moments.mean)):
            scores = scores / (moments.std + _EPSILON)
    return scores if config.score_clip is None else scores.clamp(-config.score_clip, config.score_clip)
