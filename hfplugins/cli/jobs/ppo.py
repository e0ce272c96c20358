"""`trainer: ppo`: from a recipe to a `PPOTrainer`."""

import copy
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from transformers import GenerationConfig
from trl import ModelConfig

from ...data.columns import Columns, check_columns
from ...data.sources import read_splits, split_of
from ...distributed import ranks
from ...distributed.engine import partitioned_on_load
from ...errors import UsageError
from ...lm.loading import load_tokenizer
from ...lm.rows import PROMPT_FORMATS
from ...messages import explained, suggest
from ...ppo import PPOConfig, PPOTrainer
from ...ppo.data import order_of, query_of, row_at
from ...ppo.events import tracker_options
from ...ppo.rewards import Rewards
from ..examples import marked_text
from ..imports import function_or_name, import_named
from ..recipe import Recipe
from .policy import CommonKeys, PolicyJob

# Fields of `PPOConfig` that a script reads or the trainer fills in. In a recipe they would do nothing.
_INERT = {
    "model_name": "model_name_or_path",
    "query_dataset": "dataset_name",
    "reward_model": "reward_funcs",
    "world_size": "num_processes",
    "global_batch_size": "batch_size",
    "backward_batch_size": "mini_batch_size",
    "global_backward_batch_size": "mini_batch_size",
    "is_peft_model": "use_peft",
}


@dataclass
class Script(CommonKeys):
    """The keys that belong to neither `PPOConfig` nor `ModelConfig`."""

    dataset_train_split: str = "train"
    reward_funcs: list[str] = field(default_factory=list)
    rollout_func: str | None = None
    ref_model_name_or_path: str | None = None


class PPOJob(PolicyJob):
    classes = (Script, PPOConfig, ModelConfig)
    needed = (*PolicyJob.needed, "reward_funcs")

    def __init__(self, recipe: Recipe) -> None:
        if inert := next((key for key in recipe.settings | recipe.setting_flags if key in _INERT), None):
            raise UsageError(f"`{inert}` would do nothing in a recipe. Use `{_INERT[inert]}`.")
        super().__init__(recipe)
        script, config = self.fill(Script), self.args
        tracker_options(config)
        _check_generation(config.generation_kwargs or {})
        rewards = list(map(function_or_name, script.reward_funcs))
        Rewards([each for each in rewards if not isinstance(each, str)])  # which checks their signatures
        if script.rollout_func:
            import_named(script.rollout_func)
        source, columns = script.dataset_name, Columns(script.dataset_columns, default="prompt")
        splits = read_splits(source, script.dataset_config, columns, encoding=recipe.encoding)
        self.rows = {"train": (rows := split_of(splits, script.dataset_train_split, source))}
        check_columns(source, rows.column_names, "The `ppo` trainer", (*PROMPT_FORMATS, ("query",)))
        step = copy.copy(config)
        step.batch_size *= self.backend.processes // ranks.world_size()  # the ranks of a planned launch are not here
        order_of(rows, step)
        self.other_models = [name for name in (script.ref_model_name_or_path, *rewards) if isinstance(name, str)]

    def build(self) -> PPOTrainer:
        script, config = self.fill(Script), self.fill(PPOConfig)
        if script.bf16:
            config.accelerator_kwargs["mixed_precision"] = "bf16"
        with partitioned_on_load(config.accelerator_kwargs):
            model, name = self.load_policy(), script.ref_model_name_or_path
            reference = name and self.load_with_value_head(name, self.hub | {"revision": None})
        with explained("PPOTrainer cannot be built", OSError, ImportError):
            return PPOTrainer(
                config,
                model,
                reference,
                load_tokenizer([self.model_name], **self.hub),
                self.rows["train"],
                reward_funcs=list(map(function_or_name, script.reward_funcs)),
                rollout_func=script.rollout_func and import_named(script.rollout_func),
                callbacks=self.callbacks,
            )

    def examples(self, trainer: PPOTrainer) -> dict[str, str]:
        if self.given.get("rollout_func"):  # which makes the queries itself
            return {}
        query = query_of(row_at(trainer.dataset, 0), trainer.tokenizer)
        return {"train": marked_text({"input_ids": [query]}, trainer.tokenizer)}

    def save(self, trainer: PPOTrainer) -> None:
        trainer.save_pretrained(self.output_dir)


def _check_generation(options: dict[str, Any]) -> None:
    """`generate` hands keys that it does not know to the model, so only near misses are refused."""
    known = [key for key in vars(GenerationConfig()) if not key.startswith("_")]
    for key in options:
        if key not in known and get_close_matches(str(key), known, cutoff=0.85):
            raise UsageError(f"`generation_kwargs` has no option `{key}`.{suggest(key, known)}")
    if options.get("temperature") == 0:
        raise UsageError("PPO learns from samples, so `generation_kwargs.temperature` must be above 0.")
