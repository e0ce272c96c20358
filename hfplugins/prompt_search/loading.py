"""The agent and the target, from names or objects."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel
from torch import nn
from transformers import PreTrainedModel

from ..distributed.parameters import frozen_copy
from ..distributed.passes import unsharded
from ..distributed.reference import AdapterOff
from ..errors import UsageError
from ..lm.adapters import loses_base, rewrites_base
from ..lm.loading import Name, default_dtype, find_adapter, load_config, load_model, load_tokenizer, replicated
from ..ppo import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, PPOTrainer
from ..ppo.models import ModelWithValueHead, backbone
from .config import StablePromptConfig
from .local_target import LocalTarget
from .served_target import ServedTarget
from .target import Target
from .url_target import CONCURRENT_REQUESTS, ChatApi


def load_agent_and_target(model: Any, target: Any, peft_config: PeftConfig | None) -> tuple[ModelWithValueHead, Any]:
    """The agent, and the target for `load_target`, which is None if it is the agent with its adapter off."""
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
    if isinstance(model, Name):
        config, has_adapter = load_config(model), find_adapter(model) is not None
    else:
        config, has_adapter = getattr(model, "config", None), isinstance(model, PeftModel)
    seq2seq = getattr(config, "is_encoder_decoder", False)
    if peft_config is None and not has_adapter:
        task = "SEQ_2_SEQ_LM" if seq2seq else "CAUSAL_LM"
        peft_config = LoraConfig(task_type=task, r=16, lora_alpha=32, lora_dropout=0.05)
    auto = AutoModelForSeq2SeqLMWithValueHead if seq2seq else AutoModelForCausalLMWithValueHead
    return auto.from_pretrained(model, peft_config=peft_config)


def _is_agents_base(target: Any, agent: ModelWithValueHead) -> bool:
    same_name = isinstance(target, Name) and os.fspath(target) == agent.config.name_or_path
    if same_name:  # unless the adapter has added tokens, which the target never learnt
        same_name = len({each.get_text_config().vocab_size for each in (agent.config, load_config(target))}) == 1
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
def _adapter_off(ppo: PPOTrainer) -> Iterator[None]:
    policy = ppo.unwrapped_model
    with AdapterOff(ppo.model, policy, policy.pretrained_model).active(), unsharded(ppo.model):
        yield


def load_target(target: Any, tokenizer: Any, config: StablePromptConfig, ppo: PPOTrainer) -> Target:
    """Build the target. Every rank holds a whole model, so that each scores its own prompts at its own pace."""
    if target is None:
        return LocalTarget(backbone(ppo.unwrapped_model), tokenizer, config, partial(_adapter_off, ppo))
    if isinstance(target, ChatApi):
        return ServedTarget(target, config, CONCURRENT_REQUESTS)
    device = ppo.current_device
    model = target
    if isinstance(target, Name):
        model = load_model(target, role="target", dtype=default_dtype(device))
    if isinstance(model, PreTrainedModel | PeftModel):
        if not model.can_generate():
            raise UsageError(f"The target must be a language model; got {type(model).__name__}.")
        tokenizer = tokenizer or load_tokenizer([target, model.config.name_or_path], "target_processing_class")
        return LocalTarget(replicated(model, device), tokenizer, config)
    if not callable(target) or hasattr(target, "parameters"):
        raise UsageError(
            f"`target` must be a language model, its name or URL, None or a function of texts; "
            f"got {type(target).__name__}."
        )
    return ServedTarget(target, config)
