"""`trainer: stableprompt`: from a recipe and one file of inputs and outputs to ranked prompts."""

from dataclasses import dataclass

from datasets import Dataset
from transformers import set_seed
from trl import ModelConfig

from ..core import ranks
from ..core.errors import UsageError
from ..core.loading import load_tokenizer
from ..prompt_search.budget import Budget
from ..prompt_search.config import StablePromptConfig
from ..prompt_search.metrics import find_metric
from ..prompt_search.tasks import Task, read_rows
from ..prompt_search.trainer import StablePromptTrainer
from . import settings
from .data import check_columns
from .messages import explained
from .outputs import Outputs
from .plugins import function_or_name
from .policy_job import CommonKeys, PolicyJob, load_policy
from .recipe import Recipe
from .splits import held_out, read_with_train

_ADAPTER = {"use_peft": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_SAVE_STEPS = 5


@dataclass
class Script(CommonKeys):
    """The keys that belong to neither `StablePromptConfig` nor `ModelConfig`."""

    target: str | None = None
    validation_share: float = 0.25
    test_share: float = 0.25


_CLASSES = (Script, StablePromptConfig, ModelConfig)


class SearchJob(PolicyJob):
    def __init__(self, recipe: Recipe) -> None:
        self._explicit = settings.read_settings(recipe, _CLASSES)
        super().__init__(recipe, _CLASSES, _ADAPTER | {"save_steps": _SAVE_STEPS} | self._explicit)
        script, config = self._script, self._config
        if script.bf16:
            config.ppo_kwargs.setdefault("accelerator_kwargs", {})["mixed_precision"] = "bf16"
        self._target = function_or_name(script.target)
        config.metric = function_or_name(config.metric)
        find_metric(config.metric)
        self._splits = _three_splits(script, config)
        with explained(f"{script.dataset_name}, as it was split", UsageError):
            task = Task(config, self._splits["train"], self._splits["validation"])
            test = task.held_out("test_dataset", self._splits["test"]) if "test" in self._splits else []
        Budget(config, len(task.train), len(task.validation), len(test)).affordable_steps()

    def build(self) -> StablePromptTrainer:
        name, splits = self._model.model_name_or_path, self._splits
        set_seed(self._config.seed)  # for a new value head and adapter
        with explained("StablePromptTrainer cannot be built", OSError, ImportError):
            return StablePromptTrainer(
                load_policy(name, self._model, self._explicit, self._hub, trains=True),
                self._target,
                self._config,
                splits["train"],
                splits["validation"],
                test_dataset=splits.get("test"),
                processing_class=load_tokenizer([name], **self._hub),
                callbacks=[entry.callback for entry in self.plugins],
            )

    def _finish(self, trainer: StablePromptTrainer, outputs: Outputs) -> None:
        outputs.finish(trainer.save_model, trainer.state.global_step)
        ranks.report(f"The prompts are in {self.output_dir / 'prompts.json'}.")
        trainer._ppo.accelerator.end_training()


def _three_splits(script: Script, config: StablePromptConfig) -> dict[str, Dataset]:
    source, columns = str(script.dataset_name), (config.input_column, config.output_column)
    found = read_with_train(source, script.dataset_config)
    check_columns(source, found["train"], "With these `input_column` and `output_column`, the search", (columns,))
    read_rows(config, source, found["train"])  # so that an error has the row's number in the source
    shares = {"validation": script.validation_share} | ({"test": script.test_share} if script.test_share else {})
    return held_out(found, config.input_column, shares, config.seed)
