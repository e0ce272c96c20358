"""`StablePromptTrainer`, from Kwon et al. 2024 (arXiv 2410.07652)."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate import Accelerator
from peft import PeftConfig
from tqdm.auto import tqdm
from transformers import TrainerState, set_seed
from transformers.trainer_utils import TrainOutput

from ..checkpoints import checkpoint
from ..distributed import ranks
from ..distributed.engine import join_processes, partitioned_on_load
from ..errors import UsageError
from ..integration.final_step import after_rollbacks
from ..isolation import derive_seed, preserved_rng, seeded_rng
from ..lm.chat_template import text_tokenizer
from ..lm.loading import load_tokenizer
from ..lm.served import is_url
from ..plugin import Plugin
from ..ppo import PPOTrainer
from . import loading, ranking
from .budget import FROZEN_SHARE
from .callbacks import Anchor, Findings
from .config import StablePromptConfig, ppo_config
from .search import Rollout, Search
from .task import Example, Task
from .url_target import ChatApi

FORMAT_VERSION = 1
RESULTS = "prompts.json"


class StablePromptTrainer:
    """Search for the instruction under which `target` does best. `model` is the agent that writes them.

    The agent's samples race on the training rows. With `train_agent`, PPO also trains it on their rewards.

    `target` is a language model, its name, its server's URL, a function from a list of texts to a list of answers, or
    None for the agent's own base model. `eval_dataset` decides every choice, and `test_dataset` none.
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
        dataclasses.replace(args)  # checks any field that was set after the config was made
        accelerator_kwargs = args.ppo_kwargs.get("accelerator_kwargs", {})
        join_processes(accelerator_kwargs.get("kwargs_handlers"))
        self.args = args
        self.prompts: list[ranking.Entry] = []
        self.task = task = Task(args, train_dataset, eval_dataset, test_dataset)
        self._findings = findings = Findings(task)
        if peft_config is not None:
            findings.require_training("peft_config")
        for name in filter(None, map(_plugin_name, callbacks or ())):
            findings.require_training(name)
        if isinstance(target, str) and is_url(target):
            target = ChatApi(target, args.max_answer_tokens)
        set_seed(args.seed)  # for the new adapter and value head
        is_own_base = target is None or target is model
        with partitioned_on_load(accelerator_kwargs):
            self.model, target = loading.load_agent_and_target(model, target, peft_config)
        names = [model, self.model.config.name_or_path]  # an adapter may have tokens and a template of its own
        self.processing_class = text_tokenizer(processing_class) or load_tokenizer(names)
        target_processing_class = text_tokenizer(target_processing_class)
        if is_own_base or target is None:
            target_processing_class = target_processing_class or self.processing_class
        anchors = [Anchor(self._validate, args, findings)] if args.check_every else []
        self._ppo = PPOTrainer(
            ppo_config(args, has_adapter=self.model.is_peft_model),
            self.model,
            tokenizer=self.processing_class,
            dataset=[{"prompt": ""}] * (args.prompts_per_step * ranks.world_size()),  # a step draws its own rows
            rollout_func=self._rollout,
            reward_funcs=task_reward,
            callbacks=[findings, *anchors, *(callbacks or ())],
        )
        target = loading.load_target(target, target_processing_class, args, self._ppo)
        self._search = Search(task, target, self._ppo, findings.race, findings.budget)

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
        if name := _plugin_name(callback):
            self._findings.check_training(name)  # first, so that a refusal changes nothing
        self._ppo.add_callback(callback)
        if name:
            self.require_training(name)

    def require_training(self, name: str) -> None:
        """Before `train()`, turn training on for the sake of `name`, which is how messages call the cause."""
        self._findings.require_training(name)

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainOutput:
        """Search, rank what was found into `prompts`, show it, and write it to `output_dir`."""
        folder, findings = self.args.output_dir, self._findings
        if self.prompts and not resume_from_checkpoint:
            raise UsageError("This trainer has already taken its steps. To go on, resume in a new one.")
        if resume_from_checkpoint or not (self.state.global_step or findings.frozen_steps):  # else after an outage
            self._ppo.resume(resume_from_checkpoint)
        if folder and not resume_from_checkpoint and any(ranks.gather(Path(folder, RESULTS).exists())):
            raise UsageError(f"{folder} holds the {RESULTS} of an earlier search. Choose another `output_dir`.")
        if any(ranks.gather(self._search.target.changed())):
            findings.frozen_scores, findings.race.outcomes = {}, {}  # they may be the other target's
        self._announce()
        findings.rescore(self._search.score)
        if findings.trains and self.args.frozen_baseline and self.state.global_step == 0:
            self._start_with_frozen_agent()
        output = self._ppo.run(stopped=findings.stops, updates=findings.trains)
        if findings.frozen_goal is not None:
            self._sample_frozen_agent(findings.frozen_goal, findings.budget.total)
        kinds = f" of training and {findings.frozen_steps} of the frozen agent" if findings.trains else ""
        ranks.report(
            f"The search took {output.global_step} steps{kinds}, "
            f"and sent the target {findings.budget.spent:,} texts. The final scoring follows."
        )
        self.prompts = ranking.rank(self._search, findings)
        if folder:
            self._save_prompts(Path(folder))
        if ranks.rank() == 0:
            ranking.show(self.prompts)
        return output

    def evaluate(self, eval_dataset: Any = None, *, prompt: str | None = None) -> dict[str, float]:
        """The score of `prompt`, by default the best one, or with `per_input` of the agent's rewritings."""
        rows = self.task.validation if eval_dataset is None else self.task.held_out("eval_dataset", eval_dataset)
        if prompt is None and self.args.per_input:
            score = ranking.score_agent(self._search, rows)
        elif prompt is None and not self.prompts:
            raise UsageError("There is no best prompt before `train()`. Pass a `prompt`.")
        else:
            prompt = self.prompts[0]["prompt"] if prompt is None else prompt
            (score,) = ranking.score_prompts(self._search, [prompt], rows)
        assert score.mean is not None  # only a prompt among others can have too few answers
        return {"eval_score": score.mean} | ({"eval_unanswered": score.unanswered} if score.unanswered else {})

    def rewrite(self, inputs: Sequence[str]) -> list[str]:
        """With `per_input`, the agent's instruction for each input."""
        if not self.args.per_input or isinstance(inputs, str) or not inputs:
            raise UsageError("`rewrite` takes a list of inputs, and needs `per_input`.")
        return self._search.rewrite([Example(text, ()) for text in inputs])

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Write the agent and, after `train()`, the prompts."""
        if (folder := output_dir or self.args.output_dir) is None:
            raise UsageError("`save_model` needs a folder, or an `output_dir` in the config.")
        self._ppo.save_pretrained(folder)
        if self.prompts:
            self._save_prompts(Path(folder))

    def _announce(self) -> None:
        task, limit = self.task, self.args.max_target_calls
        classes = f" into {list(task.classes)}" if task.classes else ""
        calls = f", or as many as fit {limit:,} calls of the target" if limit else ""
        reason = self._findings.reason_to_train
        agent = f"trains the agent, as `{reason}` asks" if reason else "samples the agent and does not train it"
        ranks.report(
            f"The task is {task.kind.replace('_', ' ')}{classes}. The search takes {self.args.max_steps} steps{calls}. "
            f"It {agent}."
        )

    def _start_with_frozen_agent(self) -> None:
        findings = self._findings
        if not self.args.per_input:
            self._sample_frozen_agent(math.ceil(self.args.max_steps * FROZEN_SHARE), findings.budget.frozen_total)
        elif not findings.frozen_scores:
            with preserved_rng([self._ppo.current_device]):
                findings.frozen_scores = ranking.agent_fields(self._search)

    def _sample_frozen_agent(self, steps: int, calls: float) -> None:
        """Search without updates, while the agent is as it came, until it has had these steps or calls in all."""
        args, findings, budget = self.args, self._findings, self._findings.budget
        for step in tqdm(range(findings.frozen_steps, steps), desc="Frozen agent", disable=ranks.rank() > 0):
            if step and calls - budget.spent < budget.step:
                break
            findings.record_frozen(self._frozen_rollout(step, calls - budget.spent))
            if (
                findings.frozen_goal is not None
                and args.output_dir
                and args.save_steps
                and (step + 1) % args.save_steps == 0
            ):
                self._ppo.save_state(Path(args.output_dir, f"checkpoint-{self.state.global_step}"))

    def _frozen_rollout(self, step: int, calls: float) -> Rollout:
        """The untrained agent's samples of a step are the same whether or not the search also trains."""
        with seeded_rng(derive_seed(self.args.seed, "frozen", step, ranks.rank()), [self._ppo.current_device]):
            return self._search.rollout(("frozen", step), calls)

    def _rollout(self, prompts: list[str], trainer: PPOTrainer) -> dict[str, Any]:
        step, calls, trains = trainer.state.global_step, self._findings.budget.left, self._findings.trains
        rollout = self._search.rollout(("round", step), calls) if trains else self._frozen_rollout(step, calls)
        # A prompt without a score gets the mean of the others, so that it is neither learnt nor unlearnt.
        mean = fmean([reward for reward in rollout.rewards if reward is not None] or [0])
        return {
            "prompt_ids": [sample.query for sample in rollout.samples],
            "completion_ids": [sample.response for sample in rollout.samples],
            "rewards": [mean if reward is None else reward for reward in rollout.rewards],
            "numbers": self._findings.record(rollout),
        }

    def _validate(self, model: Any) -> float:
        return self._search.validate(self.state.global_step)

    def _save_prompts(self, folder: Path) -> None:
        if ranks.rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            kept = after_rollbacks(self.state.log_history, self.state.global_step)
            results = {
                "format_version": FORMAT_VERSION,
                "task": self.task.kind,
                "classes": self.task.classes,
                "template": self.args.template,
                "steps": self.state.global_step,
                "agent_step": kept if self._findings.trains else None,
                "frozen_steps": self._findings.frozen_steps,
                "collapsed": self._findings.gave_up,
                "improved": self.improved,
                "prompts": self.prompts,
            }
            checkpoint.write_json(folder / RESULTS, results)


def _plugin_name(callback: Any) -> str | None:
    """A plugin watches or changes the agent's weights, so unlike other callbacks it needs training."""
    cls = callback if isinstance(callback, type) else type(callback)
    return cls.__name__ if issubclass(cls, Plugin) else None


def task_reward(rewards: list[float], numbers: dict[str, float], log_metric: Any, **kwargs: Any) -> list[float]:
    """PPO's reward function, which passes on what the rollout found. Its name is part of a log key."""
    for name, value in numbers.items():
        log_metric(name, value)
    return rewards
