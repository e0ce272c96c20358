"""`trainer: ppo`: from a recipe to a `PPOTrainer`, and that trainer's run to its end."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accelerate.utils import parse_flag_from_env
from datasets import Dataset
from transformers import AutoConfig, AutoTokenizer, set_seed
from trl import ModelConfig, get_peft_config, get_quantization_config

from ..core import ranks
from ..core.engine import join_processes
from ..core.errors import UsageError
from ..ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer
from ..ppo.data import order_of
from ..ppo.events import check_callback
from ..ppo.loop import PROMPT_COLUMNS
from ..ppo.reporting import tracker_options
from . import settings
from .data import check_columns, digest, read_dataset
from .messages import explained
from .models import find_adapter, fingerprint, reconcile
from .outputs import Outputs
from .plugins import build_plugins, import_named
from .recipe import Recipe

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
class Script:
    """The keys that belong to neither `PPOConfig` nor `ModelConfig`."""

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    reward_funcs: list[str] = field(default_factory=list)
    rollout_func: str | None = None
    ref_model_name_or_path: str | None = None
    resume_from_checkpoint: str | None = None
    trust_remote_code: bool = False
    bf16: bool = False


_CLASSES = (Script, PPOConfig, ModelConfig)


class PPOJob:
    """A recipe whose settings, functions and data are checked and loaded. No model is, until `build`."""

    saves_only_model = False
    has_own_state = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._given = given = settings.read_settings(recipe, _CLASSES)
        if inert := next((key for key in given if key in _INERT), None):
            raise UsageError(f"`{inert}` would do nothing in a recipe. Use `{_INERT[inert]}`.")
        for key in ("model_name_or_path", "dataset_name", "reward_funcs", "output_dir"):
            if not given.get(key):
                raise UsageError(f"{recipe.path} has no `{key}`, which the `ppo` trainer needs.")
        self._script, self._config, self._model = (settings.fill(cls, given) for cls in _CLASSES)
        script, config = self._script, self._config
        if script.bf16:
            config.accelerator_kwargs["mixed_precision"] = "bf16"
        tracker_options(config)
        self.output_dir = Path(config.output_dir)
        self.resume_from = script.resume_from_checkpoint
        join_processes()

        self.plugins = build_plugins(recipe)
        for entry in self.plugins:
            check_callback(entry.callback)
        self._rewards = [import_named(name) if ":" in name else name for name in script.reward_funcs]
        self._rollout = script.rollout_func and import_named(script.rollout_func)
        where = {"path": script.dataset_name, "name": script.dataset_config, "split": script.dataset_train_split}
        self._rows: Dataset = read_dataset(where)
        check_columns(script.dataset_name, self._rows, "The `ppo` trainer", tuple((c,) for c in PROMPT_COLUMNS))
        order_of(self._rows, config)

    def build(self) -> PPOTrainer:
        name, script = self._model.model_name_or_path, self._script
        common = {"revision": self._model.model_revision, "trust_remote_code": script.trust_remote_code}
        set_seed(self._config.seed)  # for a new value head and adapter
        model = load_policy(name, self._model, self._given, common, trains=True)
        reference = script.ref_model_name_or_path
        tokenizer = load_tokenizer(name, common)
        with explained("PPOTrainer cannot be built", OSError, ImportError):
            return PPOTrainer(
                self._config,
                model,
                reference and load_policy(reference, self._model, {}, common | {"revision": None}, trains=False),
                tokenizer,
                self._rows,
                reward_funcs=self._rewards,
                rollout_func=self._rollout,
                callbacks=[entry.callback for entry in self.plugins],
            )

    def describe(self) -> dict[str, Any]:
        """Everything that decides the result, defaults included."""
        return {
            "trainer": self.recipe.trainer,
            "settings": settings.defaults(_CLASSES) | self._given,
            "plugins": {entry.name: {"name": entry.source, **entry.options} for entry in self.plugins},
            "model": fingerprint(self._model.model_name_or_path),
            "data": {"train": digest(self._rows)},
            "launch": describe_launch(),
        }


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


def load_tokenizer(name: str, common: dict[str, Any]) -> Any:
    with explained(f"Cannot load the tokenizer of `{name}`", OSError, ValueError):
        return AutoTokenizer.from_pretrained(name, **common)


def describe_launch() -> dict[str, Any]:
    backend = "ddp" if ranks.count() > 1 else "single"
    deepspeed = parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
    return {"processes": ranks.count(), "backend": "deepspeed" if deepspeed else backend}


def train(job: PPOJob) -> PPOTrainer | None:
    outputs = Outputs(job)
    if outputs.is_finished():
        return None
    start = outputs.starting_point()
    trainer = job.build()
    outputs.begin(start)
    trainer.train(start)
    outputs.finish(lambda: trainer.save_pretrained(job.output_dir), trainer.state.global_step)
    trainer.accelerator.end_training()
    return trainer
