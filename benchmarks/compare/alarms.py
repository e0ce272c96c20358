"""Whether the right check fires on a real model that was broken on purpose, and none on harmless variants of it."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hfplugins import compare
from hfplugins.comparison.result import Comparison
from hfplugins.evaluation.paired import measure_change, outcomes
from hfplugins.lm.loading import load_model, load_tokenizer

from .. import record
from .models import BREAKS, able, broken, noisy, probes

NOISE = np.geomspace(0.002, 0.012, 18).round(4).tolist()  # the standard deviations of the random adapters' weights
HARMLESS = ["batch_size", "precision", *(f"noise_{seed}" for seed in range(len(NOISE)))]
TRIALS = 200


def run(name: str, work: Path) -> Comparison:
    folder = work / "comparisons" / name
    if name in BREAKS:
        asked = {"probes": probes()} if BREAKS[name][1] else {}
        return compare(able(work) if asked else record.MODEL, broken(name, work), output_dir=folder, **asked)
    if name == "batch_size":  # an adapter of zeros, or the answers would come from the cache
        return compare(record.MODEL, noisy(len(NOISE), 0, work), batch_size=48, output_dir=folder)
    if name == "precision":
        load_model(record.MODEL, dtype=torch.float32).save_pretrained(work / "fp32")
        load_tokenizer([record.MODEL]).save_pretrained(work / "fp32")
        return compare(work / "fp32", record.MODEL, dtype="auto", output_dir=folder)
    seed = int(name.removeprefix("noise_"))
    return compare(record.MODEL, noisy(seed, NOISE[seed], work), output_dir=folder)


def summary(found: dict[str, Any]) -> dict[str, Any]:
    checks = found["checks"]
    return {
        "worse": [name for name, check in checks.items() if check["verdict"] == "worse"],
        "too_few": [name for name, check in checks.items() if check["verdict"] == "too few to tell"],
        "reworded": round(float(np.mean([each["base"] != each["tuned"] for each in checks["stops"]["answers"]])), 2),
        "passed": {name: f"{c['base']:g} to {c['tuned']:g} of {c['prompts']}" for name, c in checks.items()},
    }


def power(harmless: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """How often 15 points are seen, when taken from a harmless variant's real passes by prompt or by template."""
    rng, seen = np.random.default_rng(0), dict[str, dict[str, float]]()
    for name in harmless[0]["checks"]:
        for way in ("prompts", "templates"):
            fired = 0
            for trial in range(TRIALS):
                checks = harmless[trial % len(harmless)]["checks"]
                rows = [row for row in checks[name]["answers"] if None not in (row["base_score"], row["tuned_score"])]
                before, after = (np.array([row[key] for row in rows]) for key in ("base_score", "tuned_score"))
                templates = np.unique([row["template"] for row in rows], return_inverse=True)[1]
                units = templates if way == "templates" else np.arange(len(rows))
                after *= (rng.random(units.max() + 1) >= 0.15 / after.mean())[units]
                change, steady = measure_change(before, after, templates), measure_change([1], [1], [0])
                fired += outcomes([change, *[steady] * (len(checks) - 1)], 0.05)[0][0] == "worse"
            seen.setdefault(name, {})[way] = fired / TRIALS
    return seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/compare-bench"), help="a stopped run goes on from here")
    work, found = parser.parse_args().work, {}
    for name in (*BREAKS, *HARMLESS):
        if not (path := work / "comparisons" / name / "compare.json").exists():
            run(name, work)
        found[name] = json.loads(path.read_text())
        print(name, summary(found[name]), flush=True)
    record.save(
        record.RESULTS / "compare_alarms.json",
        broken={name: {"should_fire": BREAKS[name][0], **summary(found[name])} for name in BREAKS},
        harmless={name: summary(found[name]) for name in HARMLESS},
        power=power([found[name] for name in HARMLESS]),
    )


if __name__ == "__main__":
    main()
