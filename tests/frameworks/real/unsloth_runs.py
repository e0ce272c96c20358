"""Train a tiny model with each plugin, as an Unsloth notebook does or without Unsloth, and save what happened.

Usage: unsloth_runs.py {unsloth,stock} MODEL PRECISION FOLDER [CASE ...]. Unsloth takes a GPU if there is one.
"""

import sys

if sys.argv[1] == "unsloth":
    from unsloth import FastLanguageModel  # it must come before transformers

import json
import traceback
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import hfplugins as hf

WAY, MODEL, PRECISION, FOLDER, *CHOSEN = sys.argv[1:]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ROWS, SIDE = json.loads(Path(MODEL, "rows.json").read_text())


def retain(**options):
    return hf.RetainCallback(max_rows=16, max_new_tokens=12, **{"strength": 10} | options)


def lisa(steps=1, rho=1.0):
    return hf.LisaCallback(SIDE, alignment_steps=steps, finetune_steps=2, rho=rho)


def watch():
    probes = ["Hum for me.", "Where does the old heron nap?"]
    return hf.WatchCallback(probes, alignment_dataset=SIDE, max_new_tokens=6, every=2, checks=False)


CASES = {
    "plain": lambda: [],
    "neutral": lambda: [retain(strength=0), lisa(0, 0), watch(), hf.VaccineCallback(rho=0)],
    "retain": lambda: [retain()],
    "lisa": lambda: [lisa()],
    "ewc": lambda: [hf.EWCCallback(SIDE, strength=300)],
    "vaccine": lambda: [hf.VaccineCallback(rho=2.0)],
    "booster": lambda: [hf.BoosterCallback(SIDE, strength=2.0, alpha=0.3)],
    "constrained_sft": lambda: [hf.ConstrainedSFTCallback(betas=[30.0, 60.0, 10.0])],
    "together": lambda: [retain(), lisa(), watch()],
    "resumed": lambda: [retain(), lisa(), watch()],
}


class Modes(TrainerCallback):
    """What generating may leave switched."""

    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, processing_class, **kwargs):
        layers = sum(bool(getattr(module, "gradient_checkpointing", False)) for module in model.modules())
        self.seen.append([layers, processing_class.padding_side])


def load():
    dtype = torch.float32 if PRECISION == "fp32" else torch.bfloat16
    if WAY == "unsloth":
        model, tokenizer = FastLanguageModel.from_pretrained(MODEL, 512, dtype, load_in_4bit=PRECISION == "4bit")
        model = FastLanguageModel.get_peft_model(model, r=8, lora_alpha=16, target_modules=TARGETS)
    else:
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype),
            AutoTokenizer.from_pretrained(MODEL),
        )
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules=TARGETS))
    generator = torch.Generator().manual_seed(0)
    for weight in trainable(model):
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.05)
    return model, tokenizer


def trainable(model):
    return [weight for _, weight in sorted(model.named_parameters()) if weight.requires_grad]


def train(case):
    model, tokenizer = load()
    rows = [{"text": tokenizer.apply_chat_template(row["messages"], tokenize=False)} for row in ROWS]
    settings = {"optim": "sgd", "learning_rate": 0.02, "lr_scheduler_type": "constant", "weight_decay": 0.0}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6, "warmup_steps": 0}
    settings |= {"seed": 0, "data_seed": 0, "max_grad_norm": 0.0, "bf16": PRECISION != "fp32", "fp16": False}
    settings |= {"save_steps": 3, "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
    args = SFTConfig(f"{FOLDER}/{case}", use_cpu=not torch.cuda.is_available(), **settings)
    modes = Modes()
    trainer = SFTTrainer(
        model=model,
        args=args,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[*CASES[case](), modes],
    )
    trainer.train(resume_from_checkpoint=f"{FOLDER}/together/checkpoint-3" if case == "resumed" else None)
    weights = torch.cat([weight.detach().float().flatten().cpu() for weight in trainable(model)])
    return {"weights": weights.tolist(), "modes": modes.seen, "log": trainer.state.log_history}


def compare():
    return {"checks": len(hf.compare(MODEL, f"{FOLDER}/plain/checkpoint-6", output_dir=f"{FOLDER}/compare").checks)}


results = {}
for case in CHOSEN or [*CASES, "compare"]:
    try:
        results[case] = compare() if case == "compare" else train(case)
    except Exception:
        results[case] = {"error": traceback.format_exc()}
    Path(FOLDER).mkdir(parents=True, exist_ok=True)
    Path(FOLDER, "results.json").write_text(json.dumps(results))
