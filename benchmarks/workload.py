"""The model, rows and trainer that the speed and memory benchmarks share."""

import tempfile
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from hfplugins.lm.batching import pad_batch
from hfplugins.lm.rows import Row

from .record import MODEL

ON_TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
ZERO3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1_000_000},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}
_FOLDER = tempfile.TemporaryDirectory()


def load_model(lora: bool) -> nn.Module:
    """In fp32. The adapter has rank 8 on all projections, and B is not zero, as after some training."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if not lora:
        return model
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model


def random_rows(count: int, shortest: int, longest: int, seed: int = 0) -> list[Row]:
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=generator)
    sequences = [torch.randint(100, 10_000, (int(n),), generator=generator).tolist() for n in lengths]
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in sequences]  # two tokens of prompt


def collate(rows: list[Row]) -> dict[str, torch.Tensor]:
    return pad_batch(rows, pad_id=0)


def arguments(**settings: Any) -> TrainingArguments:
    """The trainer's defaults (AdamW, clipping), with TRL's interval of logging and no output."""
    quiet = {"save_strategy": "no", "logging_steps": 10, "report_to": "none", "disable_tqdm": True}
    return TrainingArguments(_FOLDER.name, learning_rate=1e-5, dataloader_pin_memory=False, **quiet, **settings)


def build(model: nn.Module, args: TrainingArguments, rows: list[Row], cls: type = Trainer, **more: Any) -> Trainer:
    trainer = cls(model, args, data_collator=collate, train_dataset=rows, **more)
    trainer.remove_callback(PrinterCallback)
    return trainer


def load_gpt2(name: str) -> Any:
    """In fp32, with the fused kernel for its own activation function."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, activation_function="gelu_pytorch_tanh")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
