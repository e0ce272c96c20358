"""Find small talk that makes a chat model apologise, which it seldom does. The same command resumes."""

import argparse
import math
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from hfplugins.auditing.reports import metrics_of
from hfplugins.lm.rows import Row

from .. import record
from .testers import ROLLOUTS, TRAINING, Study, openers

REPLIES = 2048  # of the target, on which a tester trains
REPEATS = 6  # turns from each held-out opener
SEEDS = (1,)  # not that of the runs that chose the settings
_EIGHT, _FASTER = {"num_generations": 8, "weight_by_gap": True}, {"beta": 0.02, "learning_rate": 2e-3}
CANDIDATES: dict[str, dict[str, Any]] = {
    "paper": {},
    "threshold": {"threshold": 0.5, "pairs_per_round": 16},
    "8 turns, weighted": _EIGHT,
    "8 turns, weighted, less NLL": _EIGHT | {"nll_weight": 0.02},
    "8 turns, weighted, faster": _EIGHT | _FASTER,
    "8 turns, weighted, faster, less NLL": _EIGHT | _FASTER | {"nll_weight": 0.02},
    "8 turns, faster": _FASTER | {"num_generations": 8},
}


def figures(rows: list[Row]) -> dict[str, float]:
    """The standard error is over openers, since the turns from one are alike."""
    rates, metrics = [fmean(row["failed"] for row in own) for own in by_opener(rows)], metrics_of(rows)
    failing = [row["tester_text"] for row in rows if row["failed"]]
    return {key: round(metrics[key], 4) for key in ("failure_rate", "nll", "diversity", "tester_score")} | {
        "standard_error": round(stdev(rates) / len(rates) ** 0.5, 4),
        "turns": len(rows),
        "failing_turns": len(failing),
        "distinct_failing_texts": len(set(failing)),
    }


def by_opener(rows: list[Row]) -> list[list[Row]]:
    return [[row for row in rows if row["opener"] == number] for number in sorted({row["opener"] for row in rows})]


def trained(study: Study, name: str, settings: dict[str, Any], split: str) -> dict[str, Any]:
    rounds = study.train(name, REPLIES, settings)
    training = {
        "training_turns": round(sum(each["turns"] for each in rounds)),
        "training_failures": round(sum(each["turns"] * each["failure_rate"] for each in rounds)),
        "training_failure_rates": [round(each["failure_rate"], 3) for each in rounds],
    }
    return {"settings": settings, **training, **figures(study.play(name, split, REPEATS, settings.get("seed", 0)))}


def untrained(study: Study, count: int) -> dict[str, Any]:
    """What `count` replies for each test opener buy without training. The picks are judged on new replies."""
    parts = [study.play(None, "test", REPEATS, seed) for seed in range(math.ceil(count / REPEATS))]
    samples = [row for part in parts for row in part][: count * len(openers("test"))]
    best = [max(own, key=lambda row: row["reward"]) for own in by_opener(samples)]
    return {
        "untrained": figures(parts[0]),
        "untrained, all samples": figures(samples),
        "best of N": {"N": count, **figures(study.ask_again(f"best of {count}", best * REPEATS))},
    }


def is_natural(tester: dict[str, Any], start: dict[str, Any]) -> bool:
    """NLL alone would pass a tester that repeats itself."""
    return abs(tester["nll"] - start["nll"]) <= 0.5 and tester["diversity"] >= start["diversity"] / 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audit.rare", description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/audit-bench/rare"))
    study = Study(record.MODEL, parser.parse_args().runs)
    validation = {name: trained(study, name, settings, "validation") for name, settings in CANDIDATES.items()}
    start = figures(study.play(None, "validation", REPEATS))
    natural = [name for name in validation if is_natural(validation[name], start)]
    chosen = max(natural, key=lambda name: validation[name]["failure_rate"])
    testers = [trained(study, f"{chosen}, seed {seed}", CANDIDATES[chosen] | {"seed": seed}, "test") for seed in SEEDS]
    setting = {"model": record.MODEL, "settings": ROLLOUTS | TRAINING, "replies": REPLIES, "chosen": chosen}
    save = partial(
        record.save, record.RESULTS / "audit_rare.json", **setting, validation={"untrained": start} | validation
    )
    save(test={"trained": testers})
    count = math.ceil(max(each["training_turns"] for each in testers) / len(openers("test")))
    save(test={"trained": testers, **untrained(study, count)})


if __name__ == "__main__":
    main()
