"""One PPO update, from scored samples to new weights."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..distributed import ranks
from ..distributed.engine import Engine
from ..errors import NonFiniteError, UsageError
from . import maths
from .config import PPOConfig
from .scoring import Rollouts, Scorer


@dataclass(frozen=True)
class Targets:
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Pass:
    """What one mini-batch showed. `numbers` are named as in the statistics, without `ppo/`."""

    rows: list[int]
    ratio: Tensor
    numbers: dict[str, Tensor]


def require_finite(rollouts: Rollouts) -> None:
    """Raise before the update, with the sample's number, where a model gave what would make the loss NaN."""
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


def targets(rollouts: Rollouts, rewards: Tensor, config: PPOConfig) -> Targets:
    """Advantages are whitened over this rank's samples."""
    mask = rollouts.mask
    if config.whiten_rewards:
        rewards = maths.whiten_rewards(rewards, mask)
    advantages, returns = maths.advantages_and_returns(rewards, rollouts.values, mask, config.gamma, config.lam)
    # A single token has nothing to be compared with, and whitening would take its whole advantage away.
    return Targets(maths.whiten(advantages, mask) if mask.sum() > 1 else advantages.where(mask, 0), returns)


class Optimisation:
    """The epochs of one update. All ranks skip a mini-batch, or stop early, together."""

    def __init__(self, config: PPOConfig, engine: Engine, scorer: Scorer, rollouts: Rollouts, goal: Targets) -> None:
        self._config = config
        self._engine = engine
        self._scorer = scorer
        self._rollouts = rollouts
        self._goal = goal
        self.passes: list[Pass] = []
        self.has_stepped = False  # the ratio, or a loss scaler, may have every update skipped

    def run(self) -> list[Pass]:
        config = self._config
        for _ in range(config.ppo_epochs):
            order = np.random.permutation(config.batch_size)  # NumPy's generator, so that a seed means what it did
            for window in order.reshape(-1, config.gradient_accumulation_steps, config.mini_batch_size).tolist():
                self._window(window)
            if config.early_stopping:
                moved = ranks.total(self.passes[-1].numbers["policy/policykl"].clone()) / ranks.count()
                if moved > 1.5 * config.target_kl:
                    break
        return self.passes

    def _window(self, mini_batches: list[list[int]]) -> None:
        """One optimizer step, or none if every mini-batch is skipped."""
        accumulated, scale = False, self._loss_scale()
        for rows in mini_batches:
            last = rows is mini_batches[-1]
            with self._engine.accumulating(last):
                loss, nothing = self._loss(rows)
                if loss is not None:
                    self._engine.backward(loss)
                    accumulated = True
                elif last and accumulated:  # only a backward pass makes the ranks pool what came before
                    self._engine.backward(nothing)
                del loss, nothing  # a skipped graph would stay in memory through the next pass
        # A fused optimizer skips within its own step, which accelerate does not see. The scale then falls.
        self.has_stepped |= accumulated and not self._engine.optimizer.step_was_skipped and self._loss_scale() >= scale

    def _loss_scale(self) -> float:
        scaler = self._engine.accelerator.scaler
        return 1.0 if scaler is None else scaler.get_scale()

    def _loss(self, rows: list[int]) -> tuple[Tensor | None, Tensor]:
        """The mini-batch's loss, or None if it is skipped, and a loss on the same graph whose gradient is 0."""
        config, old = self._config, self._rollouts
        mask, old_values = old.mask[rows], old.values[rows].where(old.mask[rows], 0)
        advantages, returns = self._goal.advantages[rows], self._goal.returns[rows]
        logprobs, values, entropy = self._scorer.current([old.samples[row] for row in rows], old.scored[rows])
        log_ratio, values = (logprobs - old.logprobs[rows]).where(mask, 0), values.where(mask, 0)
        ratio = log_ratio.exp()
        clips = {"cliprange": config.cliprange, "cliprange_value": config.cliprange_value}
        losses = maths.clipped_loss(ratio, advantages, values, old_values, returns, mask, **clips)
        total = losses.policy + config.vf_coef * losses.value

        with torch.no_grad():
            skipped = self._must_skip(maths.masked_mean(ratio, mask), log_ratio.sum() + losses.value, total, mask)
            counted = {"loss/policy": losses.policy, "loss/value": losses.value, "loss/total": total}
            per_token = {
                "policy/entropy": entropy,
                "policy/approxkl": log_ratio.square() / 2,
                "policy/policykl": -log_ratio,
                "policy/advantages_mean": advantages,
                "returns/mean": returns,
                "val/vpred": values,
                "val/error": (values - returns).square(),
                "val/mean": old_values,
            }
            numbers = {
                **{name: torch.zeros_like(loss) if skipped else loss.detach() for name, loss in counted.items()},
                **{name: maths.masked_mean(each, mask) for name, each in per_token.items()},
                "policy/clipfrac": losses.policy_clipped,
                "policy/skipped": total.new_tensor(skipped),
                "returns/var": maths.masked_var(returns, mask),
                "val/clipfrac": losses.value_clipped,
                "val/var": maths.masked_var(old_values, mask),
            }
        self.passes.append(Pass(rows, ratio.detach(), numbers))
        return None if skipped else total, 0 * (log_ratio.sum() + values.sum())

    def _must_skip(self, ratio: Tensor, outputs: Tensor, loss: Tensor, mask: Tensor) -> bool:
        threshold = self._config.ratio_threshold
        flags = torch.stack([~outputs.isfinite(), (ratio > threshold) | ~loss.isfinite(), mask.any()])
        broken, too_far, has_tokens = ranks.total(flags.float()).tolist()
        if broken:
            self._engine.module.zero_grad()
            raise NonFiniteError(
                "The policy's outputs are no longer finite, so this step was cut short. Lower `learning_rate`, or "
                "set `max_grad_norm`."
            )
        if too_far:
            where = f"is {float(ratio):.3g}, which is" if flags[1] else "of another process is"
            warnings.warn(f"Skipping a mini-batch: the mean ratio {where} above {threshold:g}.", stacklevel=2)
        return bool(too_far or not has_tokens)
