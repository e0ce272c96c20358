"""Pretrain on patient records, then tune by PPO until generated codes are as frequent as the real ones."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import GPT2Config

from hfplugins.ppo import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer, set_seed

from .model import TimelineModel
from .timelines import PROMPT_TOKENS, Records

LENGTH = 48


def pretrained(records: Records, steps: int, rng: random.Random) -> TimelineModel:
    special = {"bos_token_id": None, "pad_token_id": records.ids["[pad]"], "eos_token_id": records.ids["[end]"]}
    sizes = {"vocab_size": len(records.ids), "n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 4}
    model = TimelineModel(GPT2Config(**sizes, **special))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        tokens, values = map(torch.stack, zip(*(records.window(rng, LENGTH) for _ in range(32)), strict=True))
        model.pretraining_loss(tokens, values).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.value_predictor.requires_grad_(False)  # only token log-probabilities enter PPO's loss
    return model.eval()


def code_kl(records: Records, tokens: Tensor) -> float:
    """KL(generated || real) between the frequencies of codes."""
    generated, real = records.frequencies(tokens), records.frequencies(records.all_codes)
    return float((generated * (generated / real).log()).sum())


class Rollouts:
    """The `rollout_func`. It samples timelines with their values, and works out each one's share of the KL."""

    def __init__(self, model: TimelineModel, records: Records) -> None:
        self._model = model
        self._records = records
        self._recent: list[Tensor] = []  # one batch has too few codes to count the rare ones

    def __call__(self, prompts: list[str], trainer: PPOTrainer) -> dict[str, Any]:
        records, queries = self._records, trainer.tokenizer(prompts, return_tensors="pt")["input_ids"]
        device = trainer.current_device
        tokens, values = self._model.sample(queries.to(device), records.is_measurement.to(device), LENGTH)
        self._recent = [*self._recent[-3:], torch.cat(tokens).cpu()]
        log_ratio = (records.frequencies(records.all_codes) / records.frequencies(torch.cat(self._recent))).log()
        return {
            "prompt_ids": list(queries),
            "completion_ids": [row[PROMPT_TOKENS:] for row in tokens],
            "token_inputs": {"values": values, "value_indicators": [row > 0 for row in values]},
            "log_ratios": [log_ratio[row[row < records.code_count].cpu()] for row in tokens],
            "kl": code_kl(records, torch.cat(self._recent)),
        }


def realism(log_ratios: list[Tensor], kl: float, log_metric: Any, **kwargs: Any) -> list[float]:
    """The mean of log p_real - log q_generated over a timeline's codes. One reward for all could not rank them."""
    log_metric("code_kl", kl)
    return [float(row.mean()) if len(row) else -1.0 for row in log_ratios]


def measure(model: TimelineModel, records: Records, prompts: Tensor) -> dict[str, float]:
    tokens = torch.cat(model.cpu().sample(prompts, records.is_measurement, LENGTH)[0])
    codes = int((tokens < records.code_count).sum())
    as_many_real = records.all_codes[torch.randint(len(records.all_codes), (codes,))]
    return {"kl": code_kl(records, tokens), "floor": code_kl(records, as_many_real), "codes": codes / len(prompts)}


def plot(history: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    titles = {"code_kl": "KL of the code frequencies, last four batches", "objective/kl": "KL from the starting model"}
    for panel, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        panel.plot([entry["step"] for entry in history[3:]], [entry[key] for entry in history[3:]])
        panel.set(title=title, xlabel="Step", ylim=0)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.ehr", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of patient records, as JSON Lines")
    parser.add_argument("--pretraining-steps", type=int, default=300)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--timelines", type=int, default=2000, help="to generate for each measurement")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/ehr"))
    options = parser.parse_args()
    set_seed(options.seed)
    rng, records = random.Random(options.seed), Records(options.data)
    model, tokenizer = pretrained(records, options.pretraining_steps, rng), records.tokenizer()
    prompts = torch.stack([records.window(rng, PROMPT_TOKENS)[0] for _ in range(2 * options.timelines)])
    for_tuning, for_measuring = prompts.chunk(2)
    before = measure(model, records, for_measuring)

    config = PPOConfig(
        token_input_padding={"values": 0, "value_indicators": False},
        score_scaling="batch",
        use_score_norm=True,
        learning_rate=1e-4,
        init_kl_coef=0.02,
        adap_kl_ctrl=False,
        lam=1.0,
        batch_size=64,
        mini_batch_size=32,
        ppo_epochs=2,
        max_steps=options.steps,
        seed=options.seed,
    )
    trainer = PPOTrainer(
        config,
        AutoModelForCausalLMWithValueHead(model),
        tokenizer=tokenizer,
        dataset=[{"prompt": tokenizer.decode(prompt)} for prompt in for_tuning],
        reward_funcs=realism,
        rollout_func=Rollouts(model, records),
    )
    trainer.train()
    trainer.save_pretrained(options.output)

    figures = json.dumps({"before": before, "after": measure(model, records, for_measuring)}, indent=1)
    (options.output / "figures.json").write_text(figures)
    plot(trainer.state.log_history, options.output / "curves.png")
    print(figures)


if __name__ == "__main__":
    main()
