"""The callbacks of a search: what it has found so far, and the anchor that also undoes a collapse."""

from statistics import fmean
from typing import Any

from transformers import TrainerControl

from ..distributed import ranks
from ..errors import UsageError
from ..methods.anchor import AnchorCallback
from ..plugin import Host, Plugin
from .config import StablePromptConfig
from .fingerprint import digest
from .search import Rollout, answered, mean_score
from .task import Task

Queue = dict[str, list[float]]  # the best distinct prompts and their rewards, best first

_PATIENCE = 3  # collapsed steps in a row
_FLAT_STEPS = 5
_SAVED = ("queue", "frozen_queue", "frozen_scores", "frozen_steps", "collapsed_steps")


class Findings(Plugin):
    """All that a search must get back on resume, beside PPO's and the anchor's state."""

    def __init__(self, task: Task) -> None:
        self.queue: Queue = {}
        self.frozen_queue: Queue = {}
        self.frozen_scores: dict[str, Any] = {}  # with `per_input`
        self.frozen_steps = self.collapsed_steps = self._flat_steps = 0
        self._config = task.config
        scored = {**task.splits, "template": task.config.template}
        self._digests = {name: digest(repr(value)) for name, value in scored.items()}

    @property
    def gave_up(self) -> bool:
        return self.collapsed_steps >= _PATIENCE

    def record_frozen(self, rollout: Rollout) -> None:
        """Take in a step of the frozen agent."""
        self._warn_if_flat(rollout)
        self.frozen_queue = self._updated(self.frozen_queue, rollout)
        self.frozen_steps += 1

    def record(self, rollout: Rollout) -> dict[str, float]:
        """Take in a step of the search, and return the numbers to log."""
        self._warn_if_flat(rollout)
        prompts = ranks.concat([sample.prompt for sample in rollout.samples])
        length = fmean(map(len, prompts))
        self.collapsed_steps = self.collapsed_steps + 1 if length < self._config.min_prompt_chars else 0
        if not self._config.per_input:
            best = next(iter(self.queue), None)
            self.queue = self._updated(self.queue, rollout)
            if (now := next(iter(self.queue), None)) != best:
                ranks.report(f"Best prompt so far, on training rows: {now!r}")
        outcomes = answered(rollout.outcomes)
        return {
            "search/score": mean_score(outcomes),
            "search/unmatched": fmean(outcome.unmatched for outcome in outcomes),
            "search/unanswered": 1 - len(outcomes) / len(rollout.outcomes),
            "search/distinct": len(set(prompts)) / len(prompts),
            "search/prompt_chars": length,
        }

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if self.gave_up:
            control.should_training_stop = True
            ranks.report(
                f"The agent's prompts have been under {self._config.min_prompt_chars} characters for {_PATIENCE} "
                "steps, so the search stops with what it has. Lower `learning_rate`, or try another `meta_prompt`."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"task": self._digests} | {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, saved in state.get("task", {}).items() if saved != self._digests.get(name)]:
            raise UsageError(f"The checkpoint's search had another `{changed[0]}`. Restore it, or start a new search.")
        for name in _SAVED:
            setattr(self, name, state[name])

    def _updated(self, queue: Queue, rollout: Rollout) -> Queue:
        """The queue with every rank's samples. Their rewards come from different batches, so it is only a shortlist."""
        for prompt, reward in ranks.concat(
            zip((each.prompt for each in rollout.samples), rollout.rewards, strict=True)
        ):
            if prompt and reward is not None:
                queue.setdefault(prompt, []).append(reward)
        return dict(sorted(queue.items(), key=lambda entry: -fmean(entry[1]))[: self._config.queue_size])

    def _warn_if_flat(self, rollout: Rollout) -> None:
        rewards = set(ranks.concat(rollout.rewards)) - {None}
        self._flat_steps = self._flat_steps + 1 if len(rewards) == 1 else 0
        if self._flat_steps == _FLAT_STEPS:
            score = mean_score(rollout.outcomes)
            ranks.report(
                f"For {_FLAT_STEPS} steps, no prompt has scored better than another (now {score:.2f}), so there is "
                "nothing to learn from. If that is low, check `metric`, `max_answer_tokens` and the target's answers."
            )


class Anchor(AnchorCallback):
    """The paper's anchor, which also rolls back a step whose prompts have collapsed."""

    keeps_ties = False

    def __init__(self, score_fn: Any, config: StablePromptConfig, findings: Findings) -> None:
        rule: dict[str, Any] = {"every": config.check_every, "threshold": config.threshold, "rollback": config.rollback}
        super().__init__(score_fn, update_reference=True, rescore=True, **rule)
        self._findings = findings

    def after_update(self, host: Host) -> None:
        if self._findings.collapsed_steps and self.rollback:
            self.roll_back(host, "the prompts have collapsed")
        else:
            super().after_update(host)
