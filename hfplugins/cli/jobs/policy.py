"""`PolicyJob`: what the jobs share that train a policy by PPO."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import set_seed
from trl import ModelConfig, get_peft_config

from ...distributed import limits, ranks
from ...distributed.engine import join_processes
from ...integration.final_step import after_rollbacks
from ...lm.loading import load_config
from ...messages import explained
from ...ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ...ppo.events import check_callback
from ..models import adapter_to_train, loading_options
from ..recipe import Recipe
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
    own_loop = "This trainer"

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        for callback in self.callbacks:
            check_callback(callback)

    def start_processes(self) -> Any:
        limits.check_engine_config(self.backend.deepspeed or {})
        self.backend.check_layout()
        config = self.fill(self.classes[1])
        join_processes()
        if ranks.world_size() > 1:  # MPI sets no WORLD_SIZE
            self.backend = dataclasses.replace(self.backend, processes=ranks.world_size())
        return config

    def fit(self, trainer: Any, checkpoint: Path | None) -> int:
        trainer.train(checkpoint)
        return after_rollbacks(trainer.state.log_history, trainer.state.global_step)

    def load_policy(self) -> Any:
        """The recipe's model with a value head, and with a new adapter if the recipe asks for one."""
        model, adapter = self.fill(ModelConfig), {}
        if adapter_to_train(model, self.given, self.hub) is None:
            if "lora_task_type" not in self.given and _is_seq2seq(self.model_name, self.hub):
                model.lora_task_type = "SEQ_2_SEQ_LM"
            with explained("The adapter's settings", ValueError):
                adapter = {"peft_config": get_peft_config(model)}
        set_seed(self.args.seed)  # for the new value head and adapter
        return self.load_with_value_head(self.model_name, self.hub, **adapter)

    def load_with_value_head(self, name: str, hub: dict[str, Any], **options: Any) -> Any:
        auto = AutoModelForSeq2SeqLMWithValueHead if _is_seq2seq(name, hub) else AutoModelForCausalLMWithValueHead
        with explained(f"Cannot load the model `{name}`", OSError, ValueError):
            return auto.from_pretrained(name, **loading_options(self.fill(ModelConfig), hub), **options)


def _is_seq2seq(name: str, hub: dict[str, Any]) -> bool:
    return getattr(load_config(name, **hub), "is_encoder_decoder", False)
