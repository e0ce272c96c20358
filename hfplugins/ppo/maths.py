"""PPO as functions of tensors. Per-token arguments are [samples, response tokens], and `mask` is boolean."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_EPSILON = torch.finfo(torch.float32).eps


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Over all unmasked tokens together. It is 0 if there are none."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def masked_var(values: Tensor, mask: Tensor) -> Tensor:
    """With Bessel's correction. It is 0 for a single token."""
    return (values - masked_mean(values, mask)).where(mask, 0).square().sum() / (mask.sum() - 1).clamp(min=1)


def std(values: Tensor) -> float:
    """The unbiased standard deviation of all values, and 0 for a single one."""
    return float(values.std()) if len(values) > 1 else 0.0


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit variance over the unmasked tokens, and 0 at the others."""
    return ((values - masked_mean(values, mask)) * (masked_var(values, mask) + 1e-8).rsqrt()).where(mask, 0)


def sampled_kl(log_ratio: Tensor, kind: str) -> Tensor:
    """The KL term of each token, from `log p - log p_ref` of the token that was sampled."""
    return {"kl": log_ratio, "abs": log_ratio.abs(), "mse": log_ratio.square() / 2}[kind]


def nonnegative_kl(log_ratio: Tensor) -> Tensor:
    """`r - 1 - log r` for `r = p_ref / p`. Its mean under `p` is the KL too, and it is never negative."""
    return torch.expm1(-log_ratio) + log_ratio


def full_kl(log_p: Tensor, log_p_ref: Tensor) -> Tensor:
    """The exact KL between distributions that lie along the last dimension."""
    p = log_p.exp()
    return (log_p - log_p_ref).mul_(p).masked_fill_(p == 0, 0).sum(-1)


def entropy(log_p: Tensor) -> Tensor:
    return -log_p.exp().mul_(log_p).nansum(-1)  # a token that the model rules out gives 0 * -inf


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """`-kl_coef * kl` at every unmasked token, and a sample's score on top at its last."""
    last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return (-kl_coef * kl).where(mask, 0) + scores[:, None].where(last, 0)


def whiten_rewards(rewards: Tensor, mask: Tensor) -> Tensor:
    """Unit variance, at the same mean."""
    return (whiten(rewards, mask) + masked_mean(rewards, mask)).where(mask, 0)


def advantages_and_returns(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation, not yet whitened. A masked token has no reward and a value of 0."""
    values = values.where(mask, 0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards.where(mask, 0) + gamma * next_values - values  # so far, the TD errors
    for t in reversed(range(advantages.size(1) - 1)):
        advantages[:, t].add_(advantages[:, t + 1], alpha=gamma * lam)
    return advantages, advantages + values


def policy_loss(ratio: Tensor, advantages: Tensor, mask: Tensor, cliprange: float) -> tuple[Tensor, Tensor]:
    """The clipped surrogate loss, and the share of tokens at which it was clipped."""
    return _worse(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange), mask)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, cliprange: float
) -> tuple[Tensor, Tensor]:
    """Half the clipped squared error, and the share of tokens at which it was clipped."""
    near_values = values.clamp(old_values - cliprange, old_values + cliprange)
    error, clipped = _worse((values - returns).square(), (near_values - returns).square(), mask)
    return error / 2, clipped


def _worse(plain: Tensor, clipped: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return masked_mean(torch.maximum(plain, clipped), mask), masked_mean((clipped > plain).float(), mask)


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
    """The mean and spread of the scores so far."""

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

    def scale(self, scores: Tensor, *, centre: bool) -> Tensor:
        """Divide by the standard deviation, unless the scores so far differ only by rounding."""
        scores = scores - self.mean if centre else scores
        return scores / (self.std + _EPSILON) if self.std > _EPSILON * max(1.0, abs(self.mean)) else scores
