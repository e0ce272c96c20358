"""The callbacks of a search: what it has found so far, and the anchor that also undoes a collapse."""

import math
from statistics import fmean
from typing import Any

from transformers import TrainerControl

from ..distributed import ranks
from ..errors import UsageError
from ..methods.anchor import AnchorCallback
from ..plugin import Host, Plugin
from .budget import Budget
from .config import StablePromptConfig, reason_to_train
from .fingerprint import digest
from .race import Race, Scorer
from .search import Rollout, answered, mean_score
from .task import Task

Queue = dict[str, list[float]]  # the best distinct prompts, best first, each with its standing in the race

_COLLAPSED_STEPS = 3  # in a row
_FLAT_STEPS = 5
_SAVED = ("queue", "frozen_queue", "frozen_scores", "frozen_steps", "collapsed_steps")


class Findings(Plugin):
    """All that a search must get back on resume, beside PPO's and the anchor's state. It also ends the steps."""

    def __init__(self, task: Task) -> None:
        self.reason_to_train = reason_to_train(task.config)
        self.race, self.budget = Race(task), Budget(task, trains=self.trains)
        self.queue: Queue = {}
        self.frozen_queue: Queue = {}
        self.frozen_scores: dict[str, Any] = {}  # with `per_input`
        self.frozen_steps = self.collapsed_steps = self._flat_steps = 0
        self._task, self._config = task, task.config
        self.called_off: int | None = None  # from then on, by how many steps the frozen agent was ahead of training
        scored = {**task.splits, "template": task.config.template}
        self._digests = {name: digest(repr(value)) for name, value in scored.items()}
        self._rows = digest(repr(task.scored))

    @property
    def trains(self) -> bool:
        return self.reason_to_train is not None

    @property
    def gave_up(self) -> bool:
        return self.collapsed_steps >= _COLLAPSED_STEPS

    @property
    def frozen_goal(self) -> int | None:
        """Once training is called off, the number of steps at which the frozen agent ends."""
        return None if self.called_off is None else self._config.max_steps + self.called_off

    @property
    def stops(self) -> bool:
        return self.gave_up or self.frozen_goal is not None or self.budget.left < self.budget.step

    def check_training(self, name: str) -> None:
        """Refuse `name`, which needs training and is not in the config, if the config or its calls rule that out."""
        reason_to_train(self._config, name)
        Budget(self._task, trains=True)

    def require_training(self, name: str) -> None:
        self.check_training(name)
        self.reason_to_train = self.reason_to_train or name
        self.budget.plan(trains=True)

    def setup(self, host: Host) -> None:
        self._resumed_at = host.step

    def record_frozen(self, rollout: Rollout) -> None:
        """Take in a step of the frozen agent."""
        self._warn_if_flat(rollout)
        self._enqueue(self.frozen_queue, ranks.concat(sample.prompt for sample in rollout.samples))
        self.frozen_steps += 1

    def record(self, rollout: Rollout) -> dict[str, float]:
        """Take in a step of the search, and return the numbers to log."""
        self._warn_if_flat(rollout)
        prompts = ranks.concat(sample.prompt for sample in rollout.samples)
        length = fmean(map(len, prompts))
        has_collapsed = self.trains and length < self._config.min_prompt_chars
        self.collapsed_steps = self.collapsed_steps + 1 if has_collapsed else 0
        if not self._config.per_input:
            self._enqueue(self.queue, prompts)
        outcomes = [outcome for own in rollout.outcomes for outcome in own]
        return {
            "search/score": _mean_score(rollout),
            "search/unmatched": fmean([outcome.unmatched for outcome in answered(outcomes)] or [0]),
            "search/unanswered": outcomes.count(None) / len(outcomes),
            "search/distinct": len(set(prompts)) / len(prompts),
            "search/prompt_chars": length,
            "search/target_calls": self.budget.spent,
        }

    def rescore(self, score: Scorer) -> None:
        """Race the queued prompts whose outcomes are not known, as after a change of the rows or of the target."""
        unknown = [prompt for prompt in self.queue | self.frozen_queue if prompt not in self.race.outcomes]
        self.race.finish(unknown, score, self.budget.left)
        for queue in (self.queue, self.frozen_queue) if unknown else ():
            self._enqueue(queue, [])

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if self.stops:
            control.should_training_stop = True
            control.should_save |= bool(self._config.save_steps)
        if self.gave_up:
            ranks.report(
                f"The agent's prompts have been under {self._config.min_prompt_chars} characters for "
                f"{_COLLAPSED_STEPS} steps, so the search stops with what it has. Lower `learning_rate`, or try "
                "another `meta_prompt`."
            )

    def state_dict(self) -> dict[str, Any]:
        race = {
            "race": {self._rows: self.race.state_dict()},
            "calls": self.budget.spent,
            "called_off": self.called_off,
            "trains": self.trains,
        }
        return {"task": self._digests} | {name: getattr(self, name) for name in _SAVED} | race

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [name for name, saved in state.get("task", {}).items() if saved != self._digests.get(name)]:
            raise UsageError(f"The checkpoint's search had another `{changed[0]}`. Restore it, or start a new search.")
        self._follow(trained=state.get("trains", True))
        for name in _SAVED:
            setattr(self, name, state[name])
        self.race.load_state_dict(state.get("race", {}).get(self._rows, {}))
        if "calls" in state:
            self.budget.spent, self.called_off = state["calls"], state["called_off"]
        else:
            self.budget.recount(self._resumed_at, self.frozen_steps)

    def _follow(self, *, trained: bool) -> None:
        """Go on as the checkpoint's search did. Every search of version 1 trained."""
        if trained and not self.trains and self._config.train_agent is None:
            self.require_training("resume_from_checkpoint")
        elif trained != self.trains:
            raise UsageError(
                f"The checkpoint's search {'trained' if trained else 'did not train'} its agent. "
                f"Remove `{self.reason_to_train or 'train_agent'}`, or start a new search."
            )

    def _enqueue(self, queue: Queue, prompts: list[str]) -> None:
        best = self._best()
        offered = [prompt for prompt in dict.fromkeys([*queue, *prompts]) if prompt and prompt in self.race.outcomes]
        rewards = zip(offered, self.race.rewards(offered), strict=True)
        standings = {prompt: [self.race.standing(prompt)] for prompt, reward in rewards if reward is not None}
        standings |= {prompt: own for prompt, own in queue.items() if prompt not in offered}  # too dear to rescore
        queue.clear()
        queue.update(best_of(standings, self._config.queue_size))
        if (now := self._best()) != best:
            ranks.report(f"Best prompt so far, on training rows: {now!r}")

    def _best(self) -> str | None:
        return next(iter(best_of(self.frozen_queue | self.queue, 1)), None)

    def _warn_if_flat(self, rollout: Rollout) -> None:
        rewards = set(ranks.concat(rollout.rewards)) - {None}
        self._flat_steps = self._flat_steps + 1 if len(rewards) == 1 else 0
        if self._flat_steps == _FLAT_STEPS:
            score = _mean_score(rollout)
            ranks.report(
                f"For {_FLAT_STEPS} steps, no prompt has scored better than another (now {score:.2f}), so there is "
                "nothing to learn from. If that is low, check `metric`, `max_answer_tokens` and the target's answers."
            )


class Anchor(AnchorCallback):
    """The paper's anchor. It also undoes a collapse, and calls off training that does not beat the frozen agent.

    It is idle in a search that does not train, since a later plugin or a checkpoint may still ask for training.
    """

    keeps_ties = False

    def __init__(self, score_fn: Any, config: StablePromptConfig, findings: Findings) -> None:
        rule: dict[str, Any] = {"every": config.check_every, "threshold": config.threshold, "rollback": config.rollback}
        super().__init__(score_fn, update_reference=True, rescore=config.per_input, **rule)
        self._findings, self._per_input = findings, config.per_input
        has_rival = config.frozen_baseline and config.rollback and not config.per_input
        self._deadline = (has_rival and (config.patience or 0) * (config.check_every or 0)) or math.inf

    def after_update(self, host: Host) -> None:
        if not self._findings.trains:
            return
        if self._findings.collapsed_steps and self.rollback:
            self.roll_back(host, "the prompts have collapsed")
        else:
            super().after_update(host)
        # Until its first promotion the anchor is the frozen agent, and after it an agent that has beaten that one.
        findings, steps = self._findings, host.step + 1
        if self._deadline <= steps < host.total_steps and not self._counts["promotions"] and not findings.gave_up:
            self.roll_back(host, "training has not beaten the frozen agent, which gets the remaining steps")
            findings.called_off = findings.frozen_steps - steps

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rescore": self.rescore}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rescore = state.get("rescore", True)  # once, since the score of version 1 is of other rows

    def _score_anchor(self, host: Host) -> float:
        return super()._score_anchor(host) if self._findings.trains else 0

    def _check(self, host: Host, score: float) -> None:
        super()._check(host, score)
        self.rescore = self._per_input


def best_of(queue: Queue, count: int) -> Queue:
    return dict(sorted(queue.items(), key=lambda entry: -fmean(entry[1]))[:count])


def _mean_score(rollout: Rollout) -> float:
    """Each prompt counts once, however many rows it met."""
    return fmean([mean_score(own) for own in rollout.outcomes if answered(own)] or [0])
