"""The default comparison's time, and its generation against `generate` on padded batches of the same size."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from hfplugins.evaluation.checks import built_in
from hfplugins.lm.batching import by_length, padded
from hfplugins.lm.continuous_batching import generate_each
from hfplugins.lm.cpu_kernels import onednn_linears
from hfplugins.lm.loading import load_model, load_tokenizer
from hfplugins.lm.reasoning import Reply
from hfplugins.lm.tokenization import prompt_tokens

from .. import record
from .models import noisy

BATCH, TOKENS = 64, 64


def commands() -> dict[str, int]:
    """From start to exit. The adapters are random ones, whose answers are as long as the base model's."""
    seconds = {}
    with tempfile.TemporaryDirectory() as work:
        for seed, name in enumerate(("first_seconds", "cached_base_seconds")):
            command = [sys.executable, "-m", "hfplugins", "compare", str(noisy(seed, 0.01, Path(work)))]
            start = time.monotonic()
            subprocess.run(command, cwd=work, env=os.environ | {"HF_ASSETS_CACHE": f"{work}/cache"}, check=True)
            seconds[name] = round(time.monotonic() - start)
    return seconds


def generation() -> dict[str, float]:
    """The baseline's batches are sorted by length. It also runs on our matrix kernels, to show what batching adds."""
    model, tokenizer = load_model(record.MODEL, dtype=torch.float32), load_tokenizer([record.MODEL])
    prompts = [prompt_tokens(tokenizer, list(each.messages)) for each in built_in()["stops"].questions]
    replies, end, start = dict[int, Reply](), tokenizer.eos_token_id, time.monotonic()
    generate_each(
        model, tokenizer, prompts, [TOKENS] * len(prompts), replies.__setitem__, stops=[end], batch_size=BATCH
    )
    ours = time.monotonic() - start
    figures = {"prompts": len(prompts), "seconds": round(ours, 1)}
    for name, kernels in (("generate", nullcontext()), ("generate_on_onednn", onednn_linears(model))):
        same, start = 0, time.monotonic()
        with kernels:
            for batch in by_length(prompts, BATCH):
                inputs = padded([prompts[index] for index in batch], model.device, filler=end, left=True)
                rows = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[
                    :, inputs["input_ids"].size(1) :
                ]
                for index, row in zip(batch, rows.tolist(), strict=True):
                    same += replies[index].tokens == (row[: row.index(end) + 1] if end in row else row)
        seconds = time.monotonic() - start
        figures |= {f"{name}_seconds": round(seconds, 1), f"{name}_ratio": round(seconds / ours, 2)}
        figures[f"{name}_same_answers"] = same
    return figures


if __name__ == "__main__":
    print(figures := commands() | generation())
    record.save(record.RESULTS / "compare_speed.json", **figures)
