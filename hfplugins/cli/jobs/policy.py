"""What the recipes that train a policy by PPO share: their common keys, the policy's loading, and the run."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trl import ModelConfig, get_peft_config

from ...distributed import limits, ranks
from ...distributed.engine import join_processes
from ...messages import explained
from ...ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ...ppo.events import check_callback
from ..models import find_base, loading_options, reconcile
from ..outputs import Outputs
from ..plugins import build_plugins
from ..recipe import Recipe
from ..training import carry_out
from .base import Job


@dataclass
class CommonKeys:
    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_columns: dict[str, str] = field(default_factory=dict)
    resume_from_checkpoint: str | None = None
    trust_remote_code: bool = False
    bf16: bool = False


class PolicyJob(Job):
    """Its `classes` are those of the recipe's own keys, of the trainer's config and of the model's."""

    own_loop = "This trainer"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        limits.check_engine_config(self.backend.deepspeed or {})
        self.backend.check_layout()
        self._script, self._config, _ = map(self.fill, self.classes)
        self._choose_folder(self._config.output_dir)
        self.resume_from = self._script.resume_from_checkpoint
        join_processes()
        if ranks.count() > 1:  # MPI sets no WORLD_SIZE
            self.backend = dataclasses.replace(self.backend, processes=ranks.count())
        self.plugins = build_plugins(recipe)
        for entry in self.plugins:
            check_callback(entry.callback)

    @abstractmethod
    def _finish(self, trainer: Any, outputs: Outputs) -> None: ...

    def train(self) -> Any:
        return carry_out(self, self._fit)

    def _fit(self, trainer: Any, outputs: Outputs, start: Path | None) -> None:
        outputs.begin(start)
        trainer.train(start)
        if ranks.index() == 0:
            trainer.state.save_to_json(str(self.output_dir / "trainer_state.json"))  # for `hfplugins report`
        self._finish(trainer, outputs)


def load_policy(name: str, model: ModelConfig, given: dict[str, Any], hub: dict[str, Any], *, trains: bool) -> Any:
    options, (adapter, config) = loading_options(model, hub), find_base(name, hub)
    seq2seq = getattr(config, "is_encoder_decoder", False)
    with explained(f"Cannot load the model `{name}`", OSError, ValueError):
        if trains and adapter:
            reconcile(adapter, model, given)
        elif trains:
            task = given.get("lora_task_type", "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM")
            options["peft_config"] = get_peft_config(dataclasses.replace(model, lora_task_type=task))
        auto = AutoModelForSeq2SeqLMWithValueHead if seq2seq else AutoModelForCausalLMWithValueHead
        return auto.from_pretrained(name, **options)
