"""Run the sentiment example under both libraries, then judge every saved model in one way, on held-out openers."""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from .. import record
from .migration import ROOT, SCRIPT, old_script
from .stepper import MODEL

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OLD, NEW = "trl 0.11.4", "hfplugins"
OPENERS, OPENER_TOKENS, NEW_TOKENS = 384, 5, 10


def train(python: str, script: Path, data: Path, seed: int, folder: Path) -> None:
    """On one thread, so that as many runs as cores go side by side. A finished run is not repeated."""
    if not (folder / "curve.json").exists():
        command = [python, script, "--data", data / "train.jsonl", "--seed", str(seed), "--output", folder]
        subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


class Judge:
    """Mean reward and exact KL, summed over the response, of plain samples."""

    def __init__(self, data: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        texts = [json.loads(line)["text"] for line in (data / "dev.jsonl").read_text().splitlines()]
        tokens = [ids[:OPENER_TOKENS] for ids in map(self._tokenizer.encode, texts) if len(ids) >= 12]
        self._openers = torch.tensor(tokens[:OPENERS])
        self._start = AutoModelForCausalLM.from_pretrained(MODEL)
        self._classifier = pipeline("sentiment-analysis", model=CLASSIFIER, top_k=None, function_to_apply="none")

    @torch.no_grad()
    def __call__(self, name: str | Path) -> dict[str, float]:
        model, eos, rewards, kls = AutoModelForCausalLM.from_pretrained(name), self._tokenizer.eos_token_id, [], []
        torch.manual_seed(0)
        for openers in self._openers.split(64):
            sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "pad_token_id": eos}
            rows = model.generate(openers, attention_mask=torch.ones_like(openers), **sampling)
            kept = rows.size(1) - OPENER_TOKENS
            log_p, log_q = (m(rows[:, :-1], logits_to_keep=kept).logits.log_softmax(-1) for m in (model, self._start))
            going = (rows[:, OPENER_TOKENS - 1 : -1] == eos).cumsum(1) == 0
            kls += ((log_p.exp() * (log_p - log_q)).sum(-1) * going).sum(1).tolist()
            outputs = self._classifier(self._tokenizer.batch_decode(rows, skip_special_tokens=True), batch_size=64)
            rewards += [entry["score"] for output in outputs for entry in output if entry["label"] == "POSITIVE"]
        return {"reward": float(np.mean(rewards)), "kl": float(np.mean(kls))}


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"reward": "Reward (the positive logit)", "kl": "KL from the starting model"}
    for panel, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for colour, library in enumerate((OLD, NEW)):
            curves = np.array([run[key] for run in runs if run["library"] == library])
            steps = np.arange(1, curves.shape[1] + 1)
            panel.plot(steps, curves.mean(0), color=f"C{colour}", label=library)
            panel.fill_between(steps, curves.min(0), curves.max(0), color=f"C{colour}", alpha=0.15)
        panel.set(title=title, xlabel="Step")
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ppo.sentiment", description=__doc__)
    parser.add_argument("--old-python", required=True, help="an interpreter that has trl==0.11.4")
    parser.add_argument("--data", type=Path, required=True, help="the folder of SST-2's train.jsonl and dev.jsonl")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--runs", type=Path, default=Path("runs/ppo-sentiment"))
    options = parser.parse_args()
    options.runs.mkdir(parents=True, exist_ok=True)
    (old := options.runs / "old_script.py").write_text(old_script())
    commands = {OLD: (options.old_python, old), NEW: (sys.executable, SCRIPT)}
    folders = {(n, s): options.runs / f"{n.split()[0]}-{s}" for s in range(options.seeds) for n in commands}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        jobs = [pool.submit(train, *commands[n], options.data, s, folder) for (n, s), folder in folders.items()]
    for job in jobs:
        job.result()

    judge, runs = Judge(options.data), []
    for (library, seed), folder in folders.items():
        if not (judged := folder / "held_out.json").exists():
            judged.write_text(json.dumps(judge(folder)))
        curve = json.loads((folder / "curve.json").read_text())
        series = {key: [round(point[key], 3) for point in curve] for key in ("reward", "kl")}
        runs.append({"library": library, "seed": seed, "held_out": json.loads(judged.read_text()), **series})
        print(library, seed, runs[-1]["held_out"], flush=True)
    print("before", before := judge(MODEL))
    record.save(record.RESULTS / "ppo_sentiment.json", before=before, runs=runs)
    plot(runs, ROOT / "docs/methods/ppo-sentiment.png")


main()
