"""Step-style PPO, with the interface of `trl==0.11.4`. Only the names in `__all__` are public."""

from transformers import set_seed

from .config import PPOConfig
from .generation import LengthSampler, respond_to_batch
from .models import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead, create_reference_model
from .trainer import PPOTrainer

__all__ = [
    "AutoModelForCausalLMWithValueHead",
    "AutoModelForSeq2SeqLMWithValueHead",
    "LengthSampler",
    "PPOConfig",
    "PPOTrainer",
    "create_reference_model",
    "respond_to_batch",
    "set_seed",
]
