"""All that differs between the supported releases of transformers, TRL, PEFT, datasets, DeepSpeed and lm-eval."""

import inspect
import json
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import torch
import yaml

from .versions import NEEDS, is_at_least, require

# A model's argument and output. An older model takes `cache=` among its other keywords, and ignores it.
CACHE = "cache" if is_at_least("transformers", "5.24") else "past_key_values"
# The training argument, and the stem of a model's methods.
CHECKPOINTING = "activation_checkpointing" if is_at_least("transformers", "5.23") else "gradient_checkpointing"

_OLD_COLUMNS = {
    "prompt_input_ids": "prompt_ids",
    "chosen_input_ids": "chosen_ids",
    "rejected_input_ids": "rejected_ids",
    "answer_input_ids": "completion_ids",
}


@dataclass
class _JsonText:
    """As much of `datasets.Json` as reading needs: a string in the table, and any value in a row."""

    decode: bool = True
    _type: str = field(default="JsonText", init=False, repr=False)

    def __call__(self) -> pa.DataType:
        return pa.string()

    def decode_example(self, text: str | None, token_per_repo_id: Any = None) -> Any:
        return None if text is None else json.loads(text)


Json: Any = getattr(datasets, "Json", _JsonText)
if Json is _JsonText:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'register_feature' is experimental")
        datasets.features.features.register_feature(_JsonText, "JsonText")


def stream_source(argument: Any) -> Any:
    """An argument of a stream's generator. Older datasets hold a file's path only in a lazy list."""
    if isinstance(argument, datasets.utils.file_utils.FilesIterable) and isinstance(path := argument.args[0], str):
        return path.rpartition("::")[2]  # after any decompression
    return argument


def dpo_trainer_class() -> Any:
    """`trl.DPOTrainer`, or a class that says why there is none. That of TRL 0.24 fails to import on transformers 5."""
    try:
        from trl import DPOTrainer
    except RuntimeError:
        if is_at_least("trl", NEEDS["VaccineDPOTrainer"]["trl"]):
            raise
        return _MissingDPOTrainer
    return DPOTrainer


class _MissingDPOTrainer:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        require("VaccineDPOTrainer")


def shifts_labels(trainer: Any) -> bool:
    """Whether each position predicts the next label, as in a causal model. transformers 5.6 does not say."""
    if hasattr(trainer, "_loss_shifts_labels"):
        return trainer._loss_shifts_labels
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    model = trainer.accelerator.unwrap_model(trainer.model)
    is_causal = LOSS_MAPPING.get(getattr(model, "loss_type", None)) is ForCausalLMLoss
    return is_causal and not model.config.is_encoder_decoder


def loss_is_accumulated(trainer: Any, num_items_in_batch: Any) -> bool:
    """Whether `compute_loss` has divided by the whole step, so that `training_step` does not."""
    from transformers import Trainer

    if hasattr(Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
        return trainer.loss_is_scaled_for_ga
    counted = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return counted or trainer.compute_loss_func is not None


def mark_loss_accumulated(trainer: Any) -> None:
    """Keep `training_step` from dividing the loss of a trainer with a `compute_loss` of its own."""
    trainer.loss_is_scaled_for_ga = True
    if not is_at_least("transformers", "5.19"):  # which only asks whether there is a loss function
        trainer.compute_loss_func = NotImplemented


def require_whole_gradients(trainer: Any) -> None:
    """Under offload, an older ZeRO-1 or -2 silently drops all but the first and last micro-batch of a step."""
    if trainer.is_deepspeed_enabled and trainer.args.gradient_accumulation_steps > 2:
        engine = trainer.model_wrapped
        if engine.zero_optimization_stage() < 3 and engine.zero_cpu_offload():
            require("ZeRO-1 or -2 with optimizer offload and over two accumulation steps")


class OpenEnd(int):
    """The `steps_in_epoch` of an epoch that may go on.

    An older loop updates after a short window only if the count of batches equals this. So it equals every such count.
    """

    window = (1, 1)  # the batches of the step under way, and of a full one

    def __eq__(self, batches: Any) -> bool:
        return bool(batches % self.window[1] == self.window[0])

    __hash__ = int.__hash__


def restore_default_adapter(trainer: Any, checkpoint: Path) -> None:
    """An older `Trainer` resumes only the adapters in subfolders if there are any, such as DPO's "ref"."""
    if is_at_least("transformers", "5.26") or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return
    if (checkpoint / "adapter_config.json").is_file() and any(checkpoint.glob("*/adapter_config.json")):
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        model.load_adapter(str(checkpoint), "default", is_trainable="default" in model.active_adapters)


def hub_entry() -> str:
    """The name in the trainer's module by which it uploads: a function that gives the client, or the upload itself."""
    import transformers.trainer

    return "upload_folder" if hasattr(transformers.trainer, "upload_folder") else "hf_api"


def with_new_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row that DPO, KTO or the reward trainer has tokenised, with the column names of the latest TRL."""
    return {_OLD_COLUMNS.get(name, name): value for name, value in row.items()}


def joined_batch(batch: Mapping[str, Any]) -> dict[str, Any] | None:
    """The batch of an older DPO or KTO, whose prompts stand apart, as the latest TRL has it. None for any other."""
    if {"prompt_input_ids", "chosen_input_ids", "chosen_attention_mask"} <= batch.keys():  # the chosen rows alone
        tokens = torch.cat([batch["prompt_input_ids"], batch["chosen_input_ids"]], 1)
        prompt, chosen = batch["prompt_attention_mask"], batch["chosen_attention_mask"]
        mask, scored = torch.cat([prompt, chosen], 1), torch.cat([prompt * 0, chosen], 1)
        label = torch.ones(len(tokens), dtype=torch.bool)
    elif {"completion_input_ids", "completion_labels", "label"} <= batch.keys():
        tokens, mask = batch["completion_input_ids"], batch["completion_attention_mask"]
        scored, label = batch["completion_labels"] >= 0, torch.as_tensor(batch["label"])
    else:
        return None
    return {"input_ids": tokens, "attention_mask": mask, "completion_mask": scored, "label": label}


def attention_mask(batch: Mapping[str, Any]) -> torch.Tensor:
    """Of the rows that the model gets. An older DPO joins its pairs later, and pads them on the right."""
    if "rejected_attention_mask" not in batch or "input_ids" in batch:
        mask = batch.get("attention_mask")
        return torch.ones_like(batch["input_ids"], dtype=torch.bool) if mask is None else mask.bool()
    prompt, chosen, rejected = (batch[f"{part}_attention_mask"].sum(1) for part in ("prompt", "chosen", "rejected"))
    lengths = torch.cat([prompt + chosen, prompt + rejected])
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]


def has_adapter(model: Any) -> bool:
    """An older PEFT leaves its config on a model into which it has merged the adapter."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer

    if not getattr(model, "peft_config", None):
        return False
    return isinstance(model, PeftModel) or any(isinstance(module, BaseTunerLayer) for module in model.modules())


def reference_pass(trainer: Any, method: str) -> str | None:
    """The name of the `method` that runs the reference. None if an older DPO has none, or may have it as an adapter."""
    if not hasattr(trainer, "ref_adapter_name"):
        return method
    is_adapter = trainer.ref_adapter_name or "ref" in getattr(trainer.model, "peft_config", ())
    is_out_of_reach = trainer.reference_free or (is_adapter and trainer.ref_model is None)
    return None if is_out_of_reach else "get_batch_loss_metrics"


def parses_tool_calls(tokenizer: Any) -> bool:
    """Whether its `parse_response` takes a response template."""
    return {"prefix", "tools"} <= inspect.signature(tokenizer.parse_response).parameters.keys()


def trl_response_templates() -> list[dict[str, Any]]:
    if find_spec("trl.chat_template_utils") is None:
        return []
    from trl import chat_template_utils

    return [each for each in vars(chat_template_utils).values() if isinstance(each, dict) and "fields" in each]


def read_task_file(file: Path) -> dict[str, Any]:
    """The config in a YAML file of lm-evaluation-harness. No function that it names is imported."""
    if find_spec("lm_eval.tasks._yaml_loader"):
        from lm_eval.tasks._yaml_loader import load_yaml

        return load_yaml(file, resolve_func=False)
    from lm_eval.utils import load_yaml_config

    if not isinstance(yaml.compose(file.read_bytes()), yaml.MappingNode):
        raise ValueError("Expected YAML dict")
    return json.loads(json.dumps(load_yaml_config(file, mode="simple"), default=lambda node: node.value))


def task_config(entry: Any) -> dict[str, Any]:
    """Of an entry in the harness's `task_index`. A tag's is that of a group of its tasks."""
    if not isinstance(entry, dict):
        return entry.cfg or {"task": sorted(entry.tags)}
    return {"task": sorted(entry["task"])} if entry["type"] == "tag" else read_task_file(Path(entry["yaml_path"]))


def load_tasks(manager: Any, spec: str) -> tuple[dict[str, Any], bool]:
    """The tasks that a name or a task's file stands for, by their names, and whether they are a group."""
    if hasattr(manager, "load"):
        loaded = manager.load([spec])
        return loaded["tasks"], bool(loaded["groups"])
    if spec not in manager.task_index:  # 0.4.11 loads only what is in its index
        manager.task_index[spec] = {"type": "task", "yaml_path": spec}
        manager.all_tasks.append(spec)

    def leaves(tree: dict[Any, Any]) -> Iterator[Any]:
        for name, node in tree.items():
            if isinstance(node, dict):
                yield from leaves(node)
            else:
                node.config.task = node.config.task or name  # one that is written out in its group
                yield node

    tree = manager.load_task_or_group([spec])
    return {task.task_name: task for task in leaves(tree)}, any(isinstance(node, dict) for node in tree.values())
