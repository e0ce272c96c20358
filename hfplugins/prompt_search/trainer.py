"""`StablePromptTrainer`, from Kwon et al. 2024 (arXiv 2410.07652)."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from peft import PeftConfig
from tqdm.auto import tqdm
from transformers import TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from ..checkpoints import checkpoint
from ..distributed import ranks
from ..distributed.engine import join_processes
from ..errors import UsageError
from ..integration.kept import after_rollbacks
from ..isolation import derive_seed, preserved_rng, seeded_rng
from ..lm.loading import load_tokenizer
from ..ppo import PPOTrainer
from ..ppo.models import backbone
from . import loading, ranking
from .agent import Agent
from .budget import Budget
from .config import StablePromptConfig
from .judge import Judge
from .local_target import LocalTarget
from .progress import Anchor, Findings
from .searches import Search
from .tasks import Row, Task

FORMAT_VERSION = 1
RESULTS = "prompts.json"


class StablePromptTrainer:
    """Search for the instruction under which `target` does best. `model` is the agent that writes them.

    `target` is a language model or its name, a function from a list of texts to a list of answers, or None for the
    agent's own base model. `eval_dataset` decides every choice, and `test_dataset` none.
    """

    def __init__(
        self,
        model: Any,
        target: Any,
        args: StablePromptConfig,
        train_dataset: Any,
        eval_dataset: Any,
        *,
        test_dataset: Any = None,
        processing_class: Any = None,
        target_processing_class: Any = None,
        peft_config: PeftConfig | None = None,
        callbacks: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(args, StablePromptConfig):
            raise UsageError(f"`args` must be a `StablePromptConfig`; got {type(args).__name__}.")
        args._check()
        join_processes()
        self.args, self._task = args, Task(args, train_dataset, eval_dataset)
        self._validation = self._task.validation
        self._test = None if test_dataset is None else self._task.held_out("test_dataset", test_dataset)
        self._budget = Budget(args, len(self._task.train), len(self._validation), len(self._test or ()))
        self.prompts: list[ranking.Entry] = []

        config = args._ppo_config(self._budget.affordable_steps())
        set_seed(args.seed)  # for the new adapter and value head
        is_own_base = target is None or target is model
        self.model, target = loading.load_agent_and_target(model, target, peft_config)
        self.processing_class = tokenizer = processing_class or load_tokenizer([self.model.config.name_or_path])
        splits = {"train_dataset": self._task.train, "eval_dataset": self._validation, "test_dataset": self._test or []}
        self._findings = Findings(args, splits | {"template": args.template})
        anchors = [Anchor(self._check, args, self._findings)] if args.check_every else []
        self._ppo = ppo = PPOTrainer(
            config,
            self.model,
            tokenizer=tokenizer,
            dataset=[{"prompt": ""}] * (args.prompts_per_step * ranks.count()),  # a step draws its own rows
            rollout_func=self._rollout,
            reward_funcs=task_reward,
            callbacks=[self._findings, *anchors, *(callbacks or ())],
        )
        if is_own_base or target is None:
            target_processing_class = target_processing_class or tokenizer
        if target is None:
            judge = Judge(LocalTarget(backbone(self.model), target_processing_class, args), args)
            judge.ready = partial(loading.agent_as_target, ppo)
        else:
            judge = Judge(loading.load_target(target, target_processing_class, args, ppo.current_device), args)
        for name, rows in splits.items():
            if rows:
                judge.check(name, rows)
        if long := [prompt for prompt in args.seed_prompts if judge.fitted(prompt) != prompt]:
            raise UsageError(f"The seed prompt {long[0]!r:.60} and the longest row exceed the target's positions.")
        agent = Agent(ppo, args)
        agent.check([row for rows in splits.values() for row in rows] if args.per_input else self._task.train)
        self._judge = judge
        self._search = Search(args, self._task, self._validation, agent, judge)

    @property
    def state(self) -> TrainerState:
        return self._ppo.state

    @property
    def accelerator(self) -> Accelerator:
        return self._ppo.accelerator

    @property
    def improved(self) -> bool:
        """After `train()`, whether a prompt of the agent's beat the seed prompts and no prompt on validation rows."""
        return ranking.improved(self.prompts)

    def add_callback(self, callback: Any) -> None:
        self._ppo.add_callback(callback)

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """Search, rank what was found into `prompts`, show it, and write it to `output_dir`."""
        folder = self.args.output_dir
        if resume_from_checkpoint or self.prompts or self.state.global_step == 0:  # else an outage cut it short
            self._ppo.resume(resume_from_checkpoint)
        if folder and not resume_from_checkpoint and any(ranks.gather(Path(folder, RESULTS).exists())):
            raise UsageError(f"{folder} holds the {RESULTS} of an earlier search. Choose another `output_dir`.")
        if any(ranks.gather(self._judge.target_changed)):
            self._findings.frozen_scores = {}  # they may be the other target's
        self._announce()
        if self.args.frozen_baseline and self.state.global_step == 0:
            self._try_frozen_agent()
        output = self._ppo.run(stopped=self._findings.gave_up)
        if (frozen := self._findings.frozen_steps) not in (0, output.global_step):
            ranks.report(f"The frozen agent had the samples of {frozen} steps, and the search of {output.global_step}.")
        self.prompts = ranking.ranked(self.args, self._search, self._findings, self._validation, self._test)
        if folder:
            self._save_prompts(Path(folder))
        if ranks.index() == 0:
            ranking.show(self.prompts)
        return output

    def evaluate(self, eval_dataset: Any = None, *, prompt: str | None = None) -> dict[str, float]:
        """The score of `prompt`, by default the best one, or with `per_input` of the agent's rewritings."""
        rows = self._validation if eval_dataset is None else self._task.held_out("eval_dataset", eval_dataset)
        if prompt is None and self.args.per_input:
            score = self._search.rewriting_score(rows)
        elif prompt is None and not self.prompts:
            raise UsageError("There is no best prompt before `train()`. Pass a `prompt`.")
        else:
            (score,) = self._search.scores([self.prompts[0]["prompt"] if prompt is None else prompt], rows)
        assert score.mean is not None  # only a prompt among others can have too few answers
        return {"eval_score": score.mean} | ({"eval_unanswered": score.unanswered} if score.unanswered else {})

    def rewrite(self, inputs: Sequence[str]) -> list[str]:
        """With `per_input`, the agent's instruction for each input."""
        if not self.args.per_input or isinstance(inputs, str) or not inputs:
            raise UsageError("`rewrite` takes a list of inputs, and needs `per_input`.")
        return self._search.rewritten([Row(text, ()) for text in inputs])

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the agent and, after `train()`, the prompts."""
        if (folder := output_dir or self.args.output_dir) is None:
            raise UsageError("`save_model` needs a folder, or an `output_dir` in the config.")
        self._ppo.save_pretrained(folder)
        if self.prompts:
            self._save_prompts(Path(folder))

    def _announce(self) -> None:
        task, steps = self._task, self.state.max_steps
        classes = f" into {list(task.classes)}" if task.classes else ""
        cut = f" in place of {self.args.max_steps}, for `max_target_calls`" if steps < self.args.max_steps else ""
        ranks.report(
            f"The task is {task.kind.replace('_', ' ')}{classes}. The search takes {steps} steps{cut}, and sends the "
            f"target at most {self._budget.calls(steps):,} texts in all."
        )

    def _try_frozen_agent(self) -> None:
        """The same search without its updates, first, while the agent is still as it came."""
        findings = self._findings
        if not self.args.per_input:
            steps = range(findings.frozen_steps, self.state.max_steps)
            for step in tqdm(steps, desc="Frozen agent", disable=ranks.index() > 0):
                with seeded_rng(derive_seed(self.args.seed, "frozen", step, ranks.index()), [self._ppo.current_device]):
                    findings.note_frozen(self._search.round(step))
        elif not findings.frozen_scores:
            with preserved_rng([self._ppo.current_device]):
                findings.frozen_scores = ranking.rewriting_scores(self._search, self._validation, self._test)

    def _rollout(self, prompts: list[str], trainer: PPOTrainer) -> dict[str, Any]:
        found = self._search.round(trainer.state.global_step)
        return {
            "prompt_ids": [draft.query for draft in found.drafts],
            "completion_ids": [draft.response for draft in found.drafts],
            "rewards": found.neutral_rewards(),
            "numbers": self._findings.note(found),
        }

    def _check(self, model: Any) -> float:
        return self._search.check(self.state.global_step)

    def _save_prompts(self, folder: Path) -> None:
        if ranks.index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            results = {
                "format_version": FORMAT_VERSION,
                "task": self._task.kind,
                "classes": self._task.classes,
                "template": self.args.template,
                "steps": self.state.global_step,
                "agent_step": after_rollbacks(self.state.log_history, self.state.global_step),
                "frozen_steps": self._findings.frozen_steps,
                "collapsed": self._findings.gave_up,
                "improved": self.improved,
                "prompts": self.prompts,
            }
            checkpoint.write_json(folder / RESULTS, results)


def task_reward(rewards: list[float], numbers: dict[str, float], log_metric: Any, **kwargs: Any) -> list[float]:
    for name, value in numbers.items():
        log_metric(name, value)
    return rewards
