"""The agent and the target, from names or objects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel
from transformers.utils import find_adapter_config_file

from ..distributed.parameters import frozen_copy
from ..distributed.passes import unsharded
from ..distributed.reference import AdapterOff
from ..errors import UsageError
from ..lm.adapters import loses_base, rewrites_base
from ..lm.loading import Name, load_tokenizer, replicated
from ..ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PPOTrainer
from ..ppo.models import ModelWithValueHead
from .config import StablePromptConfig
from .local_target import LocalTarget
from .served_target import ServedTarget


def load_agent_and_target(model: Any, target: Any, peft_config: PeftConfig | None) -> tuple[ModelWithValueHead, Any]:
    """The target is None if it is the agent with its adapter off, and else what `load_target` takes."""
    gets_rewritten = isinstance(model, PreTrainedModel) and peft_config is not None and rewrites_base(peft_config)
    if gets_rewritten and (target is None or target is model):
        target = frozen_copy(model)
    agent = _load_agent(model, peft_config)
    if not _is_agents_base(target, agent):
        return agent, target
    if not rewrites_base(adapted := agent.pretrained_model):
        return agent, None
    if isinstance(model, Name) or isinstance(target, Name):
        return agent, agent.config.name_or_path
    if any(map(loses_base, adapted.peft_config.values())):
        raise UsageError("The agent's adapter has changed the weights under it for good. Give its base as `target`.")
    return agent, frozen_copy(adapted)  # what PiSSA took out of the weights is in the adapter as it starts


def _load_agent(model: Any, peft_config: PeftConfig | None) -> ModelWithValueHead:
    """A model with a value head is taken as it is. Any other gets one, and the paper's adapter unless it has one."""
    if isinstance(model, ModelWithValueHead):
        if peft_config is not None:
            raise UsageError("`model` has a value head already. Give `peft_config` to its `from_pretrained`.")
        return model
    seq2seq = _is_encoder_decoder(model)
    has_adapter = (
        find_adapter_config_file(os.fspath(model)) if isinstance(model, Name) else isinstance(model, PeftModel)
    )
    if peft_config is None and not has_adapter:
        task = "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM"
        peft_config = LoraConfig(task_type=task, r=16, lora_alpha=32, lora_dropout=0.05)
    auto = AutoModelForSeq2SeqLMWithValueHead if seq2seq else AutoModelForCausalLMWithValueHead
    return auto.from_pretrained(model, peft_config=peft_config)


def _is_agents_base(target: Any, agent: ModelWithValueHead) -> bool:
    same_name = isinstance(target, Name) and os.fspath(target) == agent.config.name_or_path
    trained = {id(parameter) for parameter in agent.parameters() if parameter.requires_grad}
    same_object = isinstance(target, nn.Module) and any(id(each) in trained for each in target.parameters())
    adapter_only = agent.is_peft_model and all(
        f".{agent.pretrained_model.active_adapter}" in name
        for name, parameter in agent.pretrained_model.named_parameters()
        if parameter.requires_grad
    )
    if (target is None or same_object) and not adapter_only:
        raise UsageError("The target would change as the agent trains. Train an adapter alone, or give another target.")
    return target is None or same_object or (same_name and adapter_only)


@contextmanager
def agent_as_target(ppo: PPOTrainer) -> Iterator[None]:
    policy = ppo.unwrapped_model
    with AdapterOff(ppo.model, policy, policy.pretrained_model).active(), unsharded(ppo.model):
        yield


def load_target(target: Any, tokenizer: Any, config: StablePromptConfig, device: Any) -> LocalTarget | ServedTarget:
    """Every rank holds a whole model, so that each scores its own prompts at its own pace."""
    model = _load_target(target, device) if isinstance(target, Name) else target
    if isinstance(model, PreTrainedModel | PeftModel):
        if not model.can_generate():
            raise UsageError(f"The target must be a language model; got {type(model).__name__}.")
        tokenizer = tokenizer or load_tokenizer([target, model.config.name_or_path], "target_processing_class")
        return LocalTarget(replicated(model, device), tokenizer, config)
    if not callable(target) or hasattr(target, "parameters"):
        raise UsageError(
            f"`target` must be a language model, its name, None or a function of texts; got {type(target).__name__}."
        )
    return ServedTarget(target, config)


def _load_target(name: Any, device: Any) -> Any:
    try:
        auto = AutoModelForSeq2SeqLM if _is_encoder_decoder(name) else AutoModelForCausalLM
        return auto.from_pretrained(name, dtype="float32" if device.type == "cpu" else "auto")
    except (OSError, ValueError) as error:
        raise UsageError(f"The target {name} cannot be loaded as a language model: {error}") from error


def _is_encoder_decoder(model: Any) -> bool:
    if not isinstance(model, Name):
        return getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    name = os.fspath(model)
    if find_adapter_config_file(name):
        name = PeftConfig.from_pretrained(name).base_model_name_or_path
    return getattr(AutoConfig.from_pretrained(name), "is_encoder_decoder", False)
