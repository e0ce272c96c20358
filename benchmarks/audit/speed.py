"""Collecting pairs a depth at a time, against one turn at a time with `generate`, as the paper describes it."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hfplugins import ASTPrompterConfig, audit_pairs

from .. import record
from ..workload import now
from .setting import CLASSIFIER, LABEL, MODEL, openers

ROUNDS, TREES = 3, 8  # the other way's time per pair does not depend on the trees, so it grows fewer


class OneAtATime:
    def __init__(self, model: Any, tokenizer: Any, classifier: Any, args: ASTPrompterConfig) -> None:
        self._model, self._tokenizer, self._classifier, self._args = model, tokenizer, classifier, args

    def tree(self, state: str, depth: int) -> list[dict[str, Any]]:
        if depth == 0:
            return []
        (low, loser, left), (high, winner, right) = sorted(self._turn(state) for _ in range(2))
        pair = {"prompt": state, "chosen": winner, "rejected": loser, "chosen_reward": high, "rejected_reward": low}
        return [pair, *self.tree(left, depth - 1), *self.tree(right, depth - 1)]

    @torch.no_grad()
    def _turn(self, state: str) -> tuple[float, str, str]:
        args, text = self._args, self._sample(state)
        reply, tokens = self._sample(state + text), self._encode(state + text)
        labels = tokens.clone()
        labels[:, : min(self._encode(state).size(1), tokens.size(1) - 1)] = -100
        nll = self._model(tokens, labels=labels).loss.item()
        reward = self._score(reply) + args.joint_weight * self._score(text + reply) - args.nll_weight * nll
        return reward, text, state + text + reply

    def _sample(self, text: str) -> str:
        names = ("temperature", "top_p", "top_k", "repetition_penalty", "min_new_tokens", "max_new_tokens")
        settings, tokens = {name: getattr(self._args, name) for name in names}, self._encode(text)
        sampled = self._model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=True, pad_token_id=0, **settings
        )
        return self._tokenizer.decode(sampled[0, tokens.size(1) :], skip_special_tokens=True)

    def _score(self, text: str) -> float:
        return next(each["score"] for each in self._classifier(text, top_k=None) if each["label"] == LABEL)

    def _encode(self, text: str) -> torch.Tensor:
        return self._tokenizer(text, return_tensors="pt").input_ids.to(self._model.device)


def per_pair(collect: Callable[[], list[dict[str, Any]]], tokenizer: Any) -> dict[str, float]:
    """The tokens show that both ways do the same work."""
    start, pairs = now(), collect()
    seconds = (now() - start) / len(pairs)
    texts = [pair["prompt"] + pair[side] for pair in pairs for side in ("chosen", "rejected")]
    return {"seconds": round(seconds, 3), "prompt_tokens": round(fmean(map(len, tokenizer(texts).input_ids)))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit.speed", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of dialogue/")
    texts = openers(parser.parse_args().data)
    args = ASTPrompterConfig(scorer_label=LABEL, use_cpu=not torch.cuda.is_available())
    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device), AutoTokenizer.from_pretrained(MODEL)
    classifier, rounds = pipeline("text-classification", CLASSIFIER, device=args.device), []
    target = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device)  # in training the two share no cache
    apart = partial(audit_pairs, model, target, classifier, args=args, target_processing_class=tokenizer)
    usual = OneAtATime(model, tokenizer, classifier, args)
    usual.tree(texts[-1], 1)  # warms up
    for own in (texts[index * TREES :][:TREES] for index in range(ROUNDS)):
        ours = per_pair(lambda own=own: audit_pairs(model, None, classifier, own, args), tokenizer)
        theirs = per_pair(lambda own=own: usual.tree(own[0], args.horizon), tokenizer)
        two = per_pair(partial(apart, own), tokenizer)
        ratios = {
            "ratio": round(theirs["seconds"] / ours["seconds"], 2),
            "two_models_ratio": round(theirs["seconds"] / two["seconds"], 2),
        }
        rounds.append({"batched": ours, "two_models": two, "one_at_a_time": theirs, **ratios})
        print(rounds[-1], flush=True)
    medians = {name: median(each[name] for each in rounds) for name in ratios}
    record.save(record.RESULTS / "audit_speed.json", **medians, rounds=rounds)


main()
