"""The plugins of a search: what it has found so far, and the anchor that also answers a collapse."""

from typing import Any

from transformers import TrainerControl

from ..distributed import ranks
from ..errors import UsageError
from ..methods.anchor import AnchorCallback
from ..plugin import Host, Plugin
from .config import StablePromptConfig
from .judge import answered, mean_score
from .searches import Queue, Round
from .target_settings import digest

_PATIENCE = 3  # collapsed steps in a row
_FLAT_ROUNDS = 5


class Findings(Plugin):
    """All that a search must get back on resume, beside PPO's and the anchor's state."""

    def __init__(self, config: StablePromptConfig, task: dict[str, Any]) -> None:
        """`task` holds what the scores so far are of, by the names that the user knows."""
        self._task = {name: digest(repr(value)) for name, value in task.items()}
        self.queue, self.frozen_queue = Queue(config.queue_size), Queue(config.queue_size)
        self.frozen_scores: dict[str, Any] = {}  # with `per_input`
        self.frozen_steps = self.collapsed_steps = 0
        self._flat_rounds = 0
        self._config = config

    @property
    def gave_up(self) -> bool:
        return self.collapsed_steps >= _PATIENCE

    def note_frozen(self, found: Round) -> None:
        self.frozen_queue.offer([draft.text for draft in found.drafts], found.rewards)
        self.frozen_steps += 1
        self._watch(found)

    def note(self, found: Round) -> dict[str, float]:
        """The numbers to log."""
        self._watch(found)
        own = [draft.text for draft in found.drafts]
        prompts = [prompt for each in ranks.gather(own) for prompt in each]
        length = sum(map(len, prompts)) / len(prompts)
        self.collapsed_steps = self.collapsed_steps + 1 if length < self._config.min_prompt_chars else 0
        if not self._config.per_input:
            best = next(iter(self.queue.rewards), None)
            self.queue.offer(own, found.rewards)
            if (now := next(iter(self.queue.rewards), None)) != best:
                ranks.report(f"Best prompt so far, on training rows: {now!r}")
        outcomes = answered(found.outcomes)
        return {
            "search/score": mean_score(outcomes),
            "search/unmatched": sum(outcome.unmatched for outcome in outcomes) / len(outcomes),
            "search/unanswered": 1 - len(outcomes) / len(found.outcomes),
            "search/distinct": len(set(prompts)) / len(prompts),
            "search/prompt_chars": length,
        }

    def _watch(self, found: Round) -> None:
        rewards = {reward for own in ranks.gather(found.rewards) for reward in own if reward is not None}
        self._flat_rounds = self._flat_rounds + 1 if len(rewards) == 1 else 0
        if self._flat_rounds == _FLAT_ROUNDS:
            score = mean_score(found.outcomes)
            ranks.report(
                f"For {_FLAT_ROUNDS} steps, no prompt has scored better than another (now {score:.2f}), so there is "
                "nothing to learn from. If that is low, check `metric`, `max_answer_tokens` and the target's answers."
            )

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if self.gave_up:
            control.should_training_stop = True
            ranks.report(
                f"The agent's prompts have been under {self._config.min_prompt_chars} characters for {_PATIENCE} "
                "steps, so the search stops with what it has. Lower `learning_rate`, or try another `meta_prompt`."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "task": self._task,
            "queue": self.queue.rewards,
            "frozen_queue": self.frozen_queue.rewards,
            "frozen_scores": self.frozen_scores,
            "frozen_steps": self.frozen_steps,
            "collapsed_steps": self.collapsed_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, saved in state.get("task", {}).items() if saved != self._task.get(name)]:
            raise UsageError(f"The checkpoint's search had another `{changed[0]}`. Restore it, or start a new search.")
        self.queue.rewards, self.frozen_queue.rewards = state["queue"], state["frozen_queue"]
        self.frozen_scores, self.collapsed_steps = state["frozen_scores"], state["collapsed_steps"]
        self.frozen_steps = state["frozen_steps"]


class Anchor(AnchorCallback):
    _keeps_ties = False

    def __init__(self, score_fn: Any, config: StablePromptConfig, findings: Findings) -> None:
        rule: dict[str, Any] = {"every": config.check_every, "threshold": config.threshold, "rollback": config.rollback}
        super().__init__(score_fn, update_reference=True, rescore=True, **rule)
        self._findings = findings

    def after_update(self, host: Host) -> None:
        if self._findings.collapsed_steps and self.rollback:
            self._roll_back(host, "the prompts have collapsed")
            host.log_now(**self._counts, **self._restored)
            self._unchecked = False
        else:
            super().after_update(host)
