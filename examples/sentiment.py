"""The classic PPO script: make a language model continue film reviews positively.

    python examples/sentiment.py --data reviews.jsonl

Each line of the data has a `text`, whose first few tokens are the prompt.
"""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, pipeline

from hfplugins.ppo import AutoModelForCausalLMWithValueHead, LengthSampler, PPOConfig, PPOTrainer, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", type=Path, default=Path("runs/sentiment"))
options = parser.parse_args()

config = PPOConfig(model_name=options.model, learning_rate=3e-5, batch_size=16, mini_batch_size=16, seed=options.seed)
set_seed(config.seed)
tokenizer = AutoTokenizer.from_pretrained(config.model_name)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)
ref_model = AutoModelForCausalLMWithValueHead.from_pretrained(config.model_name)

opener_length = LengthSampler(2, 8)
texts = [json.loads(line)["text"] for line in options.data.read_text(encoding="utf-8").splitlines()]
openers = [tokens[: opener_length()] for tokens in map(tokenizer.encode, texts) if len(tokens) >= 12]
dataset = Dataset.from_dict({"input_ids": openers, "query": tokenizer.batch_decode(openers)})
dataset.set_format(type="torch")


def collator(rows: list[dict]) -> dict[str, list]:
    return {key: [row[key] for row in rows] for key in rows[0]}


trainer = PPOTrainer(config, model, ref_model, tokenizer, dataset=dataset, data_collator=collator)
classifier = pipeline("sentiment-analysis", model=options.classifier, device=trainer.accelerator.device)
classifier_kwargs = {"top_k": None, "function_to_apply": "none", "batch_size": 16}
sampling = {"min_length": -1, "top_k": 0.0, "top_p": 1.0, "do_sample": True, "pad_token_id": tokenizer.eos_token_id}
response_length = LengthSampler(4, 16)

curve = []
for _, batch in zip(range(options.steps), trainer.dataloader, strict=False):
    queries = batch["input_ids"]
    responses = trainer.generate(queries, length_sampler=response_length, return_prompt=False, **sampling)
    batch["response"] = tokenizer.batch_decode(responses)
    reviews = [query + response for query, response in zip(batch["query"], batch["response"], strict=True)]
    outputs = classifier(reviews, **classifier_kwargs)
    rewards = [torch.tensor(entry["score"]) for output in outputs for entry in output if entry["label"] == "POSITIVE"]
    stats = trainer.step(queries, responses, rewards)
    trainer.log_stats(stats, batch, rewards)
    curve.append({"reward": float(stats["ppo/mean_scores"]), "kl": float(stats["objective/kl"])})
    print(len(curve), curve[-1], flush=True)

trainer.save_pretrained(options.output)
(options.output / "curve.json").write_text(json.dumps(curve))
