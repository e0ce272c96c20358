"""Which way the logged figures went. For PPO and plain fine-tuning, that is the result."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from ...page import Tone
from ..history import History, is_of_training
from ..quantities import LOSS, QUANTITIES, REWARD, Quantity
from ..result import Result, counted


def read(folder: Path, history: History | None) -> Iterator[Result]:
    if history is None or history.only_sampled:
        return
    if history.steps and not history.kept:
        yield Result(f"Training kept none of its {counted(history.steps, 'step')}.", "bad", minor=True)
        return
    for quantity in QUANTITIES:
        is_the_guards = any(key.startswith("guard/") and key in history.logged for key in quantity.keys)
        if quantity.better and quantity.kept(history) and (quantity is LOSS or not is_the_guards):
            yield from _trend(quantity, history)


def _trend(quantity: Quantity, history: History) -> Iterator[Result]:
    first, kept = min(quantity.series(history).items()), sorted(quantity.kept(history).items())
    (step, end), start, title, means = kept[-1], first[1], quantity.title, ""
    is_of_batches = is_of_training(quantity.key(history))
    if not math.isfinite(end):
        if not quantity.share:  # a rate is NaN if too few answers could be judged
            yield Result(f"{title} is {end} at step {step}, so training broke down.", "bad")
        return
    if quantity is LOSS and REWARD.series(history):  # a policy's loss says nothing of its progress
        return
    if step == first[0] or not math.isfinite(start):
        yield Result(f"{title} was {quantity.text(end)} at step {step}.", "plain", minor=True)
        return
    if is_of_batches and (count := len(values := [v for _, v in kept if math.isfinite(v)]) // 10) > 1:
        start, end, means = (
            fmean(values[:count]),
            fmean(values[-count:]),
            f" (means of the first and last {count} logs)",
        )
    before, after = quantity.text(start), quantity.text(end)
    if before == after:
        tone: Tone = "bad" if quantity is REWARD else "plain"
        yield Result(f"{title} stayed at {after}{means}.", tone, minor=True)
        return
    is_worse = (end > start) != (quantity.better == "higher")
    tone = "plain" if not is_worse else "unsure" if quantity is LOSS else "bad"  # another batch has another loss
    sentence = f"{title} {'rose' if end > start else 'fell'} from {before} to {after}{means}."
    yield Result(sentence, tone, minor=is_of_batches or not is_worse)
