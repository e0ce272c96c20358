"""`trainer: stableprompt`: from a recipe and one file of inputs and outputs to ranked prompts."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from datasets import Dataset
from trl import ModelConfig

from ...data.columns import Columns, check_columns
from ...data.splits import held_out, read_with_train
from ...data.task_rows import formats_of, input_column_of, read_rows
from ...distributed import ranks
from ...distributed.engine import partitioned_on_load
from ...errors import UsageError
from ...lm.adapters import rewrites_base
from ...lm.loading import find_adapter, load_tokenizer
from ...lm.served import is_url
from ...messages import explained, printable
from ...plugin import Plugin
from ...prompt_search.budget import Budget
from ...prompt_search.config import StablePromptConfig, fill_template, reason_to_train
from ...prompt_search.metrics import find_metric
from ...prompt_search.task import Task
from ...prompt_search.trainer import StablePromptTrainer
from ..imports import function_or_name
from ..recipe import Recipe
from .policy import CommonKeys, PolicyJob


@dataclass
class Script(CommonKeys):
    """The keys that belong to neither `StablePromptConfig` nor `ModelConfig`."""

    target: str | None = None
    validation_share: float = 0.25
    test_share: float = 0.25


class SearchJob(PolicyJob):
    classes = (Script, StablePromptConfig, ModelConfig)
    presets = MappingProxyType(
        {"use_peft": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "save_steps": 5}
    )

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        script, config = self.fill(Script), self.args
        target = _target(script)
        self.other_models = [target] if isinstance(target, str) and not is_url(target) else []
        config.metric = function_or_name(config.metric)
        find_metric(config.metric)
        self.rows = _three_splits(script, config, recipe.encoding)
        with explained(f"{script.dataset_name}, as it was split", UsageError):
            task = Task(config, self.rows["train"], self.rows["validation"], self.rows.get("test"))
        plugins = [entry.name for entry in self.plugins if isinstance(entry.callback, Plugin)]
        Budget(task, trains=reason_to_train(config, *self._adapter_keys, *plugins) is not None)

    @property
    def _adapter_keys(self) -> list[str]:
        """Those that were given. Like a `peft_config`, they ask for training."""
        return [key for key in self.given if key.startswith("lora_") or key in ("use_peft", "use_rslora", "use_dora")]

    def build(self) -> StablePromptTrainer:
        script, config = self.fill(Script), self.fill(StablePromptConfig)
        name, splits, target = self.model_name, self.rows, _target(script)
        config.metric = function_or_name(config.metric)
        if script.bf16:
            config.ppo_kwargs.setdefault("accelerator_kwargs", {})["mixed_precision"] = "bf16"
        if target is None and (adapter := find_adapter(name, **self.hub)) and rewrites_base(adapter):
            target = adapter.base_model_name_or_path
        with partitioned_on_load(config.ppo_kwargs.get("accelerator_kwargs", {})):
            agent = self.load_policy()
        with explained("StablePromptTrainer cannot be built", OSError, ImportError):
            trainer = StablePromptTrainer(
                agent,
                target,
                config,
                splits["train"],
                splits["validation"],
                test_dataset=splits.get("test"),
                processing_class=load_tokenizer([name], **self.hub),
                callbacks=self.callbacks,
            )
        for key in self._adapter_keys:
            trainer.require_training(key)
        return trainer

    def examples(self, trainer: StablePromptTrainer) -> dict[str, str]:
        """Only the agent's prompts are trained on, and those are not written yet."""
        splits = {"train": trainer.task.train, "validation": trainer.task.validation, "test": trainer.task.test}
        return {
            name: printable(fill_template(self.args.template, input=rows[0].input))
            for name, rows in splits.items()
            if rows
        }

    def save(self, trainer: StablePromptTrainer) -> None:
        trainer.save_model()
        ranks.report(f"The prompts are in {self.output_dir / 'prompts.json'}.")


def _target(script: Script) -> Any:
    return script.target if is_url(script.target or "") else function_or_name(script.target)


def _three_splits(script: Script, config: StablePromptConfig, encoding: str | None) -> dict[str, Dataset]:
    source, columns = str(script.dataset_name), (config.input_column, config.output_column)
    lists = config.options_column, config.answers_column
    found = read_with_train(source, script.dataset_config, Columns(script.dataset_columns, columns, lists), encoding)
    own = found["train"].column_names
    check_columns(source, own, "With these `input_column` and `output_column`, the search", formats_of(config))
    read_rows(source, found["train"], config, check_options=False)  # an error then has the row's number in the source
    shares = {"validation": script.validation_share} | ({"test": script.test_share} if script.test_share else {})
    return held_out(found, input_column_of(own, config), shares, config.seed)
