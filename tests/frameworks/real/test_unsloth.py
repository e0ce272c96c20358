"""The real Unsloth beside stock TRL, each in a process of its own. Only on a GPU does it use its own kernels."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests import tiny

from .commands import execute

# Unsloth has a hand-written forward pass for the first two, and compiles the third.
FAMILIES = ["llama", "qwen3", "olmo2"]
METHODS = ["retain", "lisa", "ewc", "vaccine", "booster", "constrained_sft"]


def save_model(folder, family):
    """Its kernels need wider layers than the other tests' models have."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
    tokens = {"vocab_size": tiny.VOCABULARY, "pad_token_id": tiny.PAD, "bos_token_id": tiny.BOS}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes, **tokens, eos_token_id=tiny.EOS, initializer_range=0.08)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    (folder / "rows.json").write_text(json.dumps([tiny.chat_rows(24), tiny.chat_rows(8, seed=1)]))
