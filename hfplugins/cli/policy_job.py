"""What the recipes that train a policy by PPO share: their common keys, the policy's loading, and the run."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.utils import parse_flag_from_env
from datasets import Dataset
from transformers import AutoConfig
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..core import ranks
from ..core.engine import join_processes
from ..ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ..ppo.events import check_callback
from . import settings
from .data import digest
from .messages import explained
from .models import find_adapter, fingerprint, reconcile
from .outputs import Outputs
from .plugins import build_plugins
from .recipe import Recipe


@dataclass
class CommonKeys:
    dataset_name: str | None = None
    dataset_config: str | None = None
    resume_from_checkpoint: str | None = None
    trust_remote_code: bool = False
    bf16: bool = False


class PolicyJob(ABC):
    """A recipe whose settings, functions and data are checked and loaded. No model is, until `build`."""

    saves_only_model = False
    has_own_state = True
    _splits: dict[str, Dataset]

    def __init__(self, recipe: Recipe, classes: tuple[type, type, type], given: dict[str, Any], *needed: str) -> None:
        """`classes` are those of the recipe's own keys, of the trainer's config and of the model's."""
        settings.require(recipe, given, "model_name_or_path", "dataset_name", *needed, "output_dir")
        self.recipe, self._classes, self._given = recipe, classes, given
        self._script, self._config, self._model = (settings.fill(cls, given) for cls in classes)
        self._hub = {"revision": self._model.model_revision, "trust_remote_code": self._script.trust_remote_code}
        self.output_dir = Path(self._config.output_dir)
        self.resume_from = self._script.resume_from_checkpoint
        join_processes()
        self.plugins = build_plugins(recipe)
        for entry in self.plugins:
            check_callback(entry.callback)

    @abstractmethod
    def build(self) -> Any: ...

    @abstractmethod
    def _finish(self, trainer: Any, outputs: Outputs) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        backend = "ddp" if ranks.count() > 1 else "single"
        deepspeed = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
        return {
            "trainer": self.recipe.trainer,
            "settings": settings.defaults(self._classes) | self._given,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "model": fingerprint(self._model.model_name_or_path),
            "data": {name: digest(rows) for name, rows in self._splits.items()},
            "launch": {"processes": ranks.count(), "backend": "deepspeed" if deepspeed else backend},
        }

    def train(self) -> Any:
        outputs = Outputs(self)
        if outputs.is_finished():
            return None
        start = outputs.starting_point()
        trainer = self.build()
        outputs.begin(start)
        trainer.train(start)
        if ranks.index() == 0:
            trainer.state.save_to_json(str(self.output_dir / "trainer_state.json"))  # for `hfplugins report`
        self._finish(trainer, outputs)
        return trainer


def load_policy(name: str, model: ModelConfig, given: dict[str, Any], common: dict[str, Any], *, trains: bool) -> Any:
    options = {"dtype": model.dtype, "attn_implementation": model.attn_implementation, **common}
    if quantization := get_quantization_config(model):
        options["quantization_config"] = quantization
    adapter = find_adapter(name, common)
    with explained(f"Cannot load the model `{name}`", OSError, ValueError):
        base = {**common, "revision": adapter.revision} if adapter else common
        seq2seq = AutoConfig.from_pretrained(adapter.base_model_name_or_path if adapter else name, **base)
        seq2seq = getattr(seq2seq, "is_encoder_decoder", False)
        if trains and adapter:
            reconcile(adapter, model, given)
        elif trains:
            task = given.get("lora_task_type", "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM")
            options["peft_config"] = get_peft_config(dataclasses.replace(model, lora_task_type=task))
        auto = AutoModelForSeq2SeqLMWithValueHead if seq2seq else AutoModelForCausalLMWithValueHead
        return auto.from_pretrained(name, **options)
