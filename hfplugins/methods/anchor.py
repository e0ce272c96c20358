"""Anchor and rollback, from Kwon et al. 2024 (arXiv 2410.07652): keep the best weights so far, and return to them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UsageError, check_count, check_flag, check_number
from ..integration.logs import lower_is_better
from ..plugin import Host, Plugin

_OUTCOMES = ("promotions", "rollbacks", "holds")
_MOST_NAN = 3  # steps in a row. A loss that stays NaN on good weights has a cause that no rollback cures
_RECOVERY = 2.0  # of a lowered learning rate, at each hold
_LOWEST_SCALE = 1e-3  # so that a long stretch of bad rows is got over in ten holds
_NOISE_SHARE = 0.25  # of a drop. A score that is noisier than this says nothing about the learning rate


class AnchorCallback(Plugin):
    """The anchor is a copy of the best weights so far. At each check better ones replace it, and worse are undone.

    A rollback returns to the latest weights that were as good as the anchor, so a score that holds loses no step.

    Args:
        score_fn: Takes the model and returns a number. It runs on every rank, and the mean decides.
        metric: In place of `score_fn`, a metric of the trainer's evaluation, such as `"loss"`.
        greater_is_better: By default true, but for a `metric` that is a loss, a drift or over-refusal.
        every: The steps between checks. By default there is one whenever the trainer evaluates.
        threshold: The difference in score that counts.
        rollback: Whether worse weights are replaced by the anchor.
        update_reference: Whether the KL reference of PPO, DPO or GRPO follows the anchor.
        rescore: Whether the anchor is scored again at each check, as sampled scores need.
        backoff: Multiplies the learning rate at each rollback that follows another. 1 leaves the rate alone.
    """

    # The paper returns to the anchor itself, at the same rate, which will do where the weights are only a means.
    keeps_ties = True

    def __init__(
        self,
        score_fn: Callable[[Any], float] | None = None,
        *,
        metric: str | None = None,
        greater_is_better: bool | None = None,
        every: int | None = None,
        threshold: float = 0.05,
        rollback: bool = True,
        update_reference: bool = False,
        rescore: bool = False,
        backoff: float = 0.1,
    ) -> None:
        if (score_fn is None) == (metric is None):
            raise UsageError("Give the anchor one score: a `score_fn`, or a `metric` of the trainer's evaluation.")
        if not (callable(score_fn) or (isinstance(metric, str) and metric)):
            raise UsageError(f"`score_fn` must be a function and `metric` a name; got {score_fn or metric!r}.")
        if update_reference and str(metric).endswith("rewards/accuracies"):
            raise UsageError(
                f"`{metric}` is measured from the reference. If that follows the anchor, the anchor always scores 0, "
                'and nothing is ever rolled back. Use `metric="loss"`, or turn `update_reference` off.'
            )
        if greater_is_better is None:
            greater_is_better = not lower_is_better(metric or "")
        self.score_fn = score_fn
        self.metric = metric
        self.greater_is_better = check_flag("greater_is_better", greater_is_better)
        self.every = None if every is None else check_count("every", every)
        self.threshold = check_number("threshold", threshold)
        self.rollback = check_flag("rollback", rollback)
        self.update_reference = check_flag("update_reference", update_reference)
        self.rescore = check_flag("rescore", rescore)
        self.backoff = check_number("backoff", backoff)
        if not 0 < self.backoff <= 1:
            raise UsageError(
                f"`backoff` multiplies the learning rate, so it must be above 0 and at most 1; got {backoff}."
            )

    def setup(self, host: Host) -> None:
        if self.every is None and not host.has_eval_strategy:
            raise UsageError("The trainer never evaluates, so the anchor would not be checked. Set `every`.")
        if not (self.rollback or self.update_reference):
            host.report("`rollback` and `update_reference` are off, so training is watched and not changed.")
        self._anchor = host.weights.snapshot("anchor")
        self._good = self._anchor  # what a rollback returns to
        if self.keeps_ties and self.rollback and (self.rescore or self.update_reference):  # a hold must not move it
            self._good = host.weights.keep("good", lambda: {name: own.clone() for name, own in self._anchor.items()})
        self._good_step: int | None = 0
        self._nan_steps: set[int] = set()
        self._steps, self._statistics = host.step, _running_statistics(host.model)
        self._counts = dict.fromkeys(_OUTCOMES, 0)
        self._unchecked = False  # whether the weights have moved since the last check
        self._anchor_score = math.nan
        self._lr_scale, self._just_undone, self._paced_step = 1.0, False, -1
        if self._backs_off:
            host.scale_learning_rate(lambda: self._lr_scale)
        if self.update_reference:
            host.set_reference(self._anchor)
        if host.step == 0:  # otherwise the run resumes, and the score is in its state
            self._anchor_score = self._score_anchor(host)
            if not math.isfinite(self._anchor_score):
                host.report(f"the starting score is {self._anchor_score}, so any finite one will count as better.")

    def after_update(self, host: Host) -> None:
        self._unchecked, self._steps = True, host.step + 1
        if self.every and (self._steps % self.every == 0 or self._steps == host.total_steps):
            self._check(host, self._score(host))

    def after_evaluation(self, host: Host, metrics: Mapping[str, float]) -> None:
        if self.every is None and self._unchecked:
            # The trainer's own evaluation drew other random numbers than the anchor's will.
            self._check(host, self._score(host, None if self.rescore else metrics))

    def after_last_step(self, host: Host) -> None:
        if self._unchecked:
            self._check(host, self._score(host))

    def after_training(self, host: Host) -> None:
        if self.keeps_ties and self._steps and self._good_step == 0 and self._counts["rollbacks"]:
            raise UsageError(
                f"The anchor undid all {self._steps} steps, so the weights are those that training began with. Lower "
                "`learning_rate`, check more often, or raise `threshold`."
            )

    def recover_from_nan(self, host: Host) -> bool:
        self._nan_steps.add(self._steps)
        if not self.rollback or self._nan_steps.issuperset(range(self._steps + 1 - _MOST_NAN, self._steps)):
            return False
        self.roll_back(host, "the loss or the weights are not finite")
        return True

    def roll_back(self, host: Host, reason: str) -> None:
        """Return to the last good weights now, between two checks."""
        self._restore(host, reason)
        self._pace(host, -math.inf)
        self._unchecked = False
        host.log_now(**self._standing, **self._restored)

    def state_dict(self) -> dict[str, Any]:
        score = self._anchor_score if math.isfinite(self._anchor_score) else None
        good = {"good_step": self._good_step, "statistics": {k: v.tolist() for k, v in self._statistics.items()}}
        checks = {"score": score, "counts": dict(self._counts), "unchecked": self._unchecked, "scale": self._scale}
        return {**good, **checks, "lr_scale": self._lr_scale, "just_undone": self._just_undone}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("scale", self._scale) != self._scale:
            raise UsageError(
                f"The checkpoint's anchor has a score by {state['scale']}, and this run's would be by {self._scale}. "
                "Keep `metric` and `greater_is_better`, or load the checkpoint as the model of a new run."
            )
        self._anchor_score = math.nan if state["score"] is None else state["score"]
        self._counts, self._unchecked = state["counts"], state["unchecked"]
        self._good_step = state.get("good_step", None if self._counts["promotions"] else 0)  # version 1 lacks both
        self._statistics |= {name: torch.tensor(values) for name, values in state.get("statistics", {}).items()}
        if self._backs_off:
            self._lr_scale, self._just_undone = state.get("lr_scale", 1.0), state.get("just_undone", False)

    @property
    def _backs_off(self) -> bool:
        return self.keeps_ties and self.rollback and self.backoff < 1

    @property
    def _standing(self) -> dict[str, float]:
        return {**self._counts, **({"lr_scale": self._lr_scale} if self._backs_off else {})}

    @property
    def _restored(self) -> dict[str, int]:
        return {} if self._good_step is None else {"restored_step": self._good_step}

    @property
    def _scale(self) -> str:
        return f"{'highest' if self.greater_is_better else 'lowest'} {self.metric or 'score_fn'}".replace("eval_", "")

    def _check(self, host: Host, score: float) -> None:
        if self.rescore:
            self._anchor_score = self._score_anchor(host)
        against = self._anchor_score
        delta = self._improvement(score, against)
        is_undone = delta < -self.threshold and self.rollback
        if delta > self.threshold:
            self._promote(host, score)
        elif is_undone:
            self._restore(host, f"the score is {score:.4g}, against the anchor's {against:.4g}")
        else:
            self._counts["holds"] += 1
            if self.keeps_ties and self.rollback:
                self._keep(host)
        self._pace(host, delta)
        self._unchecked = False
        restored = self._restored if is_undone else {}
        host.log_now(score=score, anchor_score=against, delta=delta, **self._standing, **restored)

    def _pace(self, host: Host, delta: float) -> None:
        """Lower the rate if rollbacks repeat, keep one that gains, and raise one that changes little."""
        if not self._backs_off or host.step == self._paced_step:  # a NaN has already undone this step
            return
        is_undone = delta < -self.threshold
        repeats = is_undone and self._just_undone
        if abs(delta) <= self.threshold or (repeats and self._is_noise(host, -delta)):
            self._lr_scale = min(self._lr_scale * _RECOVERY, 1.0)
        elif repeats:
            self._lr_scale = max(self._lr_scale * self.backoff, _LOWEST_SCALE)
        self._just_undone, self._paced_step = is_undone, host.step

    def _is_noise(self, host: Host, drop: float) -> bool:
        """The restored weights should score as the anchor did. If not, that may be luck which no lower rate beats."""
        if math.isinf(drop):
            return False
        noise = abs(self._improvement(self._score(host), self._anchor_score))
        return noise > max(self.threshold, drop * _NOISE_SHARE)

    def _promote(self, host: Host, score: float) -> None:
        self._keep(host)
        self._anchor_score = score
        self._counts["promotions"] += 1
        self._move_anchor(host)

    def _move_anchor(self, host: Host) -> None:
        if self._good is not self._anchor:
            host.weights.snapshot("anchor", retake=True)
        if self.update_reference:
            host.set_reference(self._anchor)
            if self.metric and not self.rescore:  # DPO's loss, for one, is measured from the reference
                self._anchor_score = self._score(host)

    def _keep(self, host: Host) -> None:
        host.weights.snapshot("anchor" if self._good is self._anchor else "good", retake=True)
        self._good_step, self._statistics = self._steps, _running_statistics(host.model)

    def _restore(self, host: Host, reason: str) -> None:
        host.weights.restore(self._good)
        for name, values in self._statistics.items():
            host.model.get_buffer(name).copy_(values)
        host.reset_optimizer()
        if self.update_reference and self._good is not self._anchor:  # the KL starts from 0 again
            self._move_anchor(host)
        self._counts["rollbacks"] += 1
        host.report(f"rolled back: {reason}.")

    def _improvement(self, score: float, against: float) -> float:
        if not math.isfinite(score):
            return -math.inf
        if not math.isfinite(against):
            return math.inf
        return score - against if self.greater_is_better else against - score

    def _score_anchor(self, host: Host) -> float:
        with host.weights.swapped(self._anchor):
            return self._score(host)

    def _score(self, host: Host, metrics: Mapping[str, float] | None = None) -> float:
        if self.score_fn is not None:
            return host.measure(self.score_fn)
        metrics = host.evaluate() if metrics is None else metrics
        for name in (f"eval_{self.metric}", str(self.metric)):
            if name in metrics:
                return float(metrics[name])
        raise UsageError(f"The evaluation has no metric `{self.metric}`. It has: {', '.join(metrics)}.")


def _running_statistics(model: nn.Module) -> dict[str, Tensor]:
    """Batch norm's, which training changes as it does the weights."""
    names = ("running_mean", "running_var", "num_batches_tracked")
    return {name: buffer.clone() for name, buffer in model.named_buffers() if name.rpartition(".")[2] in names}
