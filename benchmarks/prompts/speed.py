"""Scoring 4 prompts on 16 rows with a causal target, against one padded pass for each prompt."""

import json
import random
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfplugins import StablePromptConfig
from hfplugins.prompt_search.config import fill_template
from hfplugins.prompt_search.local_target import LocalTarget

from .. import record
from ..workload import now

CLASSES = ("yes", "no")  # one token each, which is the padded pass's best case
TICKETS = Path(__file__).parents[2] / "recipes/data/tickets.jsonl"
ROUNDS = 5


@torch.no_grad()
def padded_pass(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    """With logits at the last position only."""
    chats = [[{"role": "user", "content": text}] for text in texts]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0).to(model.device)
    logits = model(**batch.to(model.device), position_ids=positions, logits_to_keep=1, use_cache=False).logits
    return logits[:, -1].log_softmax(-1)[:, tokenizer.convert_tokens_to_ids(list(CLASSES))].cpu()


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(record.MODEL, dtype=torch.float32)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    tokenizer, config = AutoTokenizer.from_pretrained(record.MODEL, padding_side="left"), StablePromptConfig()
    target, rng = LocalTarget(model, tokenizer, config), random.Random(0)
    inputs = [json.loads(line)["prompt"][0]["content"] for line in TICKETS.read_text().splitlines()][:16]
    words, figures = " ".join(inputs).split(), {}
    for length in (10, 30, 80):
        ratios, gap = [], 0.0
        for _ in range(1 + ROUNDS):
            prompts = [" ".join(rng.choices(words, k=length)) for _ in range(4)]
            texts = [
                [fill_template(config.template, prompt=prompt, input=text) for text in inputs] for prompt in prompts
            ]
            start = now()
            ours = target.log_probabilities([text for own in texts for text in own], [CLASSES] * 64)
            middle = now()
            theirs = torch.cat([padded_pass(model, tokenizer, own) for own in texts])
            ratios.append((now() - middle) / (middle - start))
            gap = max(gap, float((torch.stack(ours) - theirs).abs().max()))
        figures[f"prompts of {length} words"] = {"speed_ratio": round(median(ratios[1:]), 2), "largest_difference": gap}
    print(json.dumps(figures, indent=1))
    record.save(record.RESULTS / "prompt_speed.json", **figures)


main()
