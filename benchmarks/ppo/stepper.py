"""One library's side of the speed benchmark. It takes a step for each line of input, and prints what that cost."""

import json
import random
import resource
import sys
import time
from importlib import import_module

import torch
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"
SAMPLES, MINI_BATCH = 16, 8


def main(library_name: str) -> None:
    library = import_module(library_name)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    model = library.AutoModelForCausalLMWithValueHead.from_pretrained(MODEL)
    config = library.PPOConfig(batch_size=SAMPLES, mini_batch_size=MINI_BATCH, learning_rate=1e-7)  # nothing is skipped
    trainer = library.PPOTrainer(config, model, None, tokenizer)
    for line in sys.stdin:
        rng = random.Random(int(line))
        queries, responses = (
            [torch.tensor(rng.choices(range(50000), k=rng.randint(*lengths))) for _ in range(SAMPLES)]
            for lengths in ((8, 40), (4, 20))
        )
        start = time.perf_counter()
        stats = trainer.step(queries, responses, [torch.tensor(rng.random()) for _ in range(SAMPLES)])
        seconds = time.perf_counter() - start
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else on_host
        result = {"seconds": seconds, "peak_mb": peak / 1e6, "loss": float(stats["ppo/loss/total"])}
        print("result", json.dumps(result), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
