"""The checks of the trainer's constructor, and its default optimizer."""

import warnings
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from ..errors import UsageError
from .config import PPOConfig
from .models import ModelWithValueHead


def checked_arguments(
    config: Any, model: Any, tokenizer: Any, optimizer: Any, lr_scheduler: Any
) -> tuple[PPOConfig, ModelWithValueHead]:
    if not isinstance(config, PPOConfig):
        raise UsageError(f"`config` must be an `hfplugins.ppo.PPOConfig`; got {type(config).__name__}.")
    config._check()
    if not isinstance(model, ModelWithValueHead):
        raise UsageError(
            f"`model` needs a value head; got {type(model).__name__}. Wrap it with "
            "`AutoModelForCausalLMWithValueHead.from_pretrained(model)`, or its `Seq2SeqLM` twin."
        )
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UsageError(f"`tokenizer` must be a tokenizer of transformers; got {type(tokenizer).__name__}.")
    trainable = {id(parameter) for parameter in model.pretrained_model.parameters() if parameter.requires_grad}
    if not trainable:
        raise UsageError(
            "Only the value head would train: the policy is frozen. Load an adapter with `is_trainable=True`."
        )
    if optimizer is not None:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        way_out = "Build it from `model.parameters()`."
        if not held & trainable:
            raise UsageError(f"`optimizer` holds none of the policy's trainable weights. {way_out}")
        if any(p.requires_grad and id(p) not in held for p in model.v_head.parameters()):
            warnings.warn(f"`optimizer` does not hold the value head, which will not learn. {way_out}", stacklevel=3)
    if lr_scheduler is not None and getattr(lr_scheduler, "optimizer", None) is not (optimizer or object()):
        raise UsageError("`lr_scheduler` would change nothing: pass the optimizer that it was built on as `optimizer`.")
    return config, model


def default_optimizer(model: ModelWithValueHead, config: PPOConfig, accelerator: Any) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not all(parameter.is_floating_point() for parameter in parameters):
        raise UsageError("Quantised weights cannot train. Add an adapter with `peft_config`.")
    return torch.optim.Adam(parameters, lr=config.learning_rate, fused=accelerator.device.type in ("cpu", "cuda"))
