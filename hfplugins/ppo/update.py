"""One PPO update, from scored samples to new weights, and its statistics under the names of TRL 0.11."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributed import ranks
from ..errors import NonFiniteError
from . import maths
from .config import PPOConfig
from .policy import DIVERGED, Outputs, Policy, Rollouts
from .samples import Sample


@dataclass(frozen=True)
class _Pass:
    """What one mini-batch showed. `numbers` are named as in the statistics, without `ppo/`."""

    rows: list[int]
    skipped: bool
    ratio: Tensor
    numbers: dict[str, Tensor]


class Learner:
    """PPO's update, and what it carries from one step to the next. All ranks skip, or stop early, together."""

    def __init__(self, config: PPOConfig, policy: Policy, tokenizer: Any) -> None:
        self._config, self._policy, self._tokenizer = config, policy, tokenizer
        target = config.target if config.adap_kl_ctrl else None
        self.kl_ctl = maths.KLController(config.init_kl_coef, target, config.horizon)
        self.moments = maths.RunningMoments()

    def update(self, samples: list[Sample], before_update: Callable[[float], None]) -> dict[str, Any]:
        """Take the step, and return its statistics. `before_update` gets the mean score that the weights earned."""
        config, policy, engine = self._config, self._policy, self._policy.engine
        raw_scores = ranks.concat([sample.score for sample in samples])
        clock = _Clock()

        windows = self._shuffled()
        rollouts, outputs = policy.rollouts(samples, [rows for window in windows for rows in window])
        mask = rollouts.mask
        before_update(sum(raw_scores) / len(raw_scores))
        clock.lap("forward_pass")

        # Scores are scaled over all ranks.
        self.moments = (self.moments if config.score_scaling == "running" else maths.RunningMoments()).merged(
            raw_scores
        )
        scores = torch.tensor(raw_scores, dtype=torch.float64)
        if config.use_score_scaling:
            scores = self.moments.scale(scores, centre=config.use_score_norm)
        if config.score_clip is not None:
            scores = scores.clamp(-config.score_clip, config.score_clip)
        own_scores = scores.view(ranks.world_size(), -1)[ranks.rank()].float().to(policy.device)
        rewards = maths.token_rewards(own_scores, rollouts.kl, mask, self.kl_ctl.value)
        clock.lap("compute_rewards")

        # Rewards and advantages are whitened over this rank's samples.
        if config.whiten_rewards:
            rewards = maths.whiten_rewards(rewards, mask)
        # Without a critic nothing predicts the score, so all of it must reach the first token.
        values, lam = (rollouts.values, config.lam) if config.use_critic else (torch.zeros_like(rewards), 1.0)
        advantages, returns = maths.advantages_and_returns(rewards, values, mask, config.gamma, lam)
        # A single token has nothing to be compared with, and whitening would take its whole advantage away.
        advantages = maths.whiten(advantages, mask) if mask.sum() > 1 else advantages.where(mask, 0)
        clock.lap("compute_advantages")

        passes: list[_Pass] = []
        for epoch in range(config.ppo_epochs):
            for window in self._shuffled() if epoch else windows:
                has_gradient = False
                for rows in window:
                    with engine.accumulating(last := rows is window[-1]):
                        outputs = outputs or policy.forward([samples[row] for row in rows], rollouts.scored[rows])
                        loss, latest = self._loss(outputs, rollouts, rows, advantages[rows], returns[rows])
                        has_gradient |= not latest.skipped
                        # Only the window's last backward makes the ranks pool what came before, and steps.
                        if not latest.skipped or (last and has_gradient):
                            engine.backward(loss)
                        del loss  # a skipped graph would stay in memory through the next pass
                        outputs = None
                    passes.append(latest)
            if config.early_stopping and _rank_mean(latest.numbers["policy/policykl"]) > 1.5 * config.target_kl:
                break
        policy.check_weights()
        clock.lap("optimize_step")

        stats = self._statistics(rollouts, scores.float(), advantages, passes)
        self.kl_ctl.update(stats["objective/kl"], len(raw_scores))
        clock.lap("calc_stats")
        return stats | clock.times()

    def _shuffled(self) -> list[list[list[int]]]:
        """An epoch's windows of mini-batches of rows. It is NumPy's generator, so that a seed means what it did."""
        config = self._config
        order = np.random.permutation(config.batch_size)
        return order.reshape(-1, config.gradient_accumulation_steps, config.mini_batch_size).tolist()

    def _loss(
        self, new: Outputs, old: Rollouts, rows: list[int], advantages: Tensor, returns: Tensor
    ) -> tuple[Tensor, _Pass]:
        """A mini-batch's loss. That of a skipped one has the same graph, and a gradient of 0."""
        config, mask = self._config, old.mask[rows]
        logprobs, values, entropy = new
        values, old_values = values.where(mask, 0), old.values[rows].where(mask, 0)
        log_ratio = (logprobs - old.logprobs[rows]).where(mask, 0)
        ratio = log_ratio.exp()
        policy_loss, policy_clipped = maths.policy_loss(ratio, advantages, mask, config.cliprange)
        value_loss, value_clipped = maths.value_loss(values, old_values, returns, mask, config.cliprange_value)
        loss = policy_loss + config.use_critic * config.vf_coef * value_loss

        with torch.no_grad():
            skipped = self._must_skip(maths.masked_mean(ratio, mask), log_ratio.sum() + value_loss, loss, mask)
            losses = {"loss/policy": policy_loss, "loss/value": value_loss, "loss/total": loss}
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
                **{name: torch.zeros_like(each) if skipped else each.detach() for name, each in losses.items()},
                **{name: maths.masked_mean(each, mask) for name, each in per_token.items()},
                "policy/clipfrac": policy_clipped,
                "policy/skipped": loss.new_tensor(skipped),
                "returns/var": maths.masked_var(returns, mask),
                "val/clipfrac": value_clipped,
                "val/var": maths.masked_var(old_values, mask),
            }
        return 0 * (log_ratio.sum() + values.sum()) if skipped else loss, _Pass(rows, skipped, ratio.detach(), numbers)

    def _must_skip(self, ratio: Tensor, outputs: Tensor, loss: Tensor, mask: Tensor) -> bool:
        threshold = self._config.ratio_threshold
        flags = torch.stack([~outputs.isfinite(), (ratio > threshold) | ~loss.isfinite(), mask.any()])
        broken, too_far, has_tokens = ranks.all_reduce(flags.float()).tolist()
        if broken:
            self._policy.model.zero_grad()
            raise NonFiniteError(f"The policy's outputs are no longer finite, so this step was cut short. {DIVERGED}")
        if too_far:
            where = f"is {float(ratio):.3g}, which is" if flags[1] else "of another process is"
            warnings.warn(f"Skipping a mini-batch: the mean ratio {where} above {threshold:g}.", stacklevel=2)
        return bool(too_far or not has_tokens)

    def _statistics(
        self, rollouts: Rollouts, scores: Tensor, advantages: Tensor, passes: list[_Pass]
    ) -> dict[str, Any]:
        """Numbers are over all ranks, and arrays are this rank's."""
        mask, kl_coef = rollouts.mask, self.kl_ctl.value
        kl_sums = rollouts.kl.where(mask, 0).sum(1)
        log_ratio = (rollouts.logprobs - rollouts.ref_logprobs).where(mask, 0)
        means = {
            "objective/kl": kl_sums.mean(),
            "objective/kl_nonnegative": maths.nonnegative_kl(log_ratio).sum(1).mean(),
            "objective/entropy": -rollouts.logprobs.where(mask, 0).sum(1).mean(),
            "ppo/mean_non_score_reward": -kl_coef * maths.masked_mean(rollouts.kl, mask),
            **{f"ppo/{key}": torch.stack([each.numbers[key] for each in passes]).mean() for key in passes[0].numbers},
        }
        stats: dict[str, Any] = dict(zip(means, _rank_mean(torch.stack(list(means.values()))).tolist(), strict=True))
        columns = _Columns(rollouts, self._policy.model.is_encoder_decoder, self._tokenizer.padding_side == "left")
        variance = stats["ppo/returns/var"]
        stats |= {
            "objective/kl_coef": kl_coef,
            "objective/kl_dist": kl_sums.cpu().numpy(),
            "objective/logprobs": columns(rollouts.logprobs),
            "objective/ref_logprobs": columns(rollouts.ref_logprobs),
            "ppo/mean_scores": float(scores.mean()),
            "ppo/std_scores": maths.std(scores),
            "ppo/policy/advantages": columns(advantages)[[row for each in passes for row in each.rows]].ravel(),
            "ppo/policy/ratio": np.concatenate([columns(each.ratio, each.rows, filler=1.0) for each in passes]).ravel(),
            "ppo/val/var_explained": 1 - stats["ppo/val/error"] / variance if variance else 0.0,
            "ppo/learning_rate": float(self._policy.engine.optimizer.param_groups[0]["lr"]),
        }
        for name, part in (("queries", "query"), ("responses", "response")):
            own = [len(getattr(sample, part)) for sample in rollouts.samples]
            lengths = torch.tensor(ranks.gather(own), dtype=torch.float32).flatten()
            stats[f"tokens/{name}_len_mean"] = float(lengths.mean())
            stats[f"tokens/{name}_len_std"] = maths.std(lengths)
            stats[f"tokens/{name}_dist"] = np.array(own, dtype=np.float32)
        if stats["objective/kl"] < -1:
            warnings.warn(
                f"The KL estimate is {stats['objective/kl']:.2f}. Below -1 it suggests that the responses were not "
                "sampled from the policy as it is scored: look for top-k, top-p, a minimum length or another "
                "temperature.",
                stacklevel=4,
            )
        return stats


def _rank_mean(values: Tensor) -> Tensor:
    return ranks.all_reduce(values.clone()) / ranks.world_size()


class _Columns:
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


class _Clock:
    """The seconds that each part of a step takes."""

    def __init__(self) -> None:
        self._laps: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, name: str) -> None:
        before, self._last = self._last, time.perf_counter()
        self._laps[f"time/ppo/{name}"] = self._last - before

    def times(self) -> dict[str, float]:
        return self._laps | {"time/ppo/total": sum(self._laps.values())}
