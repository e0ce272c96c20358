"""Mistakes in `TrainingArguments` that the trainer would meet only once the model is loaded."""

import copy
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config
from transformers.utils import is_liger_kernel_available

from ..errors import UsageError, check_count, check_number
from ..messages import explained, listed


def check_arguments(args: TrainingArguments) -> None:
    for key in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        check_count(key, getattr(args, key))
    check_count("dataloader_num_workers", args.dataloader_num_workers, least=0)
    for key in ("learning_rate", "weight_decay"):
        check_number(key, getattr(args, key))
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0):
        raise UsageError("The run would have no steps. Set `max_steps` or `num_train_epochs` above 0.")
    installed = {*get_available_reporting_integrations(), "azure_ml", "flyte"}  # which that list may leave out
    if absent := [name for name in args.report_to if name not in installed]:
        raise UsageError(f"`report_to` names {listed(absent)}, which is not an installed logger. Install or remove it.")
    if args.use_liger_kernel and not is_liger_kernel_available():
        raise UsageError("`use_liger_kernel` needs liger-kernel, which is not installed.")
    if args.deepspeed:
        _require_agreement(args.hf_deepspeed_config)
    _check_optimizer(args)


def check_planned_deepspeed(config: dict[str, Any], args: TrainingArguments, processes: int) -> None:
    """For `args` that were made without it."""
    launched = SimpleNamespace(**vars(args) | {"world_size": processes})
    try:
        with explained("The DeepSpeed config", ValueError, TypeError, ImportError):
            compared = HfTrainerDeepSpeedConfig(copy.deepcopy(config))
            compared.trainer_config_process(launched)
    finally:
        unset_hf_deepspeed_config()  # or a model would be built in shards
    _require_agreement(compared)


def _require_agreement(compared: HfTrainerDeepSpeedConfig) -> None:
    if lines := "\n".join(compared.mismatches):
        raise UsageError(f'The DeepSpeed config disagrees with the recipe. Set these to "auto" in it:\n{lines}')


def _check_optimizer(args: TrainingArguments) -> None:
    weights = [torch.zeros(1, 1, device="cpu")]
    # These look for their library, and then refuse to be chosen without a model.
    needs_model = args.optim_target_modules or "lomo" in args.optim.value
    with (
        explained(f"`optim` is {args.optim.value}, with these settings", ImportError, ValueError),
        suppress(*[ValueError] * bool(needs_model)),
    ):
        cls, options = Trainer.get_optimizer_cls_and_kwargs(args)
        if getattr(cls, "__module__", "").startswith("torch.optim"):  # others may need their device
            cls(weights, **options)
    with explained("`lr_scheduler_kwargs`", TypeError, ValueError):
        optimizer = torch.optim.SGD(weights, lr=args.learning_rate or 1.0)
        get_scheduler(args.lr_scheduler_type, optimizer, 0, 1000, args.lr_scheduler_kwargs)
