"""The time and peak memory of `step`. The two libraries take turns on the same batches."""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from .. import record


def step(process: subprocess.Popen, seed: int) -> dict[str, float]:
    print(seed, file=process.stdin, flush=True)
    return json.loads(next(line for line in process.stdout if line.startswith("result ")).partition(" ")[2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ppo.speed", description=__doc__)
    parser.add_argument("--old-python", required=True, help="an interpreter that has trl==0.11.4")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as stack:
        processes = {}
        for library, python in {"trl": options.old_python, "hfplugins.ppo": sys.executable}.items():
            command = [python, "-W", "ignore", "-m", f"{__package__}.stepper", library]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[library] = stack.enter_context(subprocess.Popen(command, **pipes))
        rounds = [{name: step(each, seed) for name, each in processes.items()} for seed in range(options.steps + 1)]
    timed = rounds[1:]  # the first allocates the optimizer's state
    ratios = [each["trl"]["seconds"] / each["hfplugins.ppo"]["seconds"] for each in timed]
    figures = {
        "speed_up": {"median": median(ratios), "least": min(ratios), "most": max(ratios)},
        "seconds": {name: median(each[name]["seconds"] for each in timed) for name in processes},
        "peak_mb": {name: timed[-1][name]["peak_mb"] for name in processes},
        "losses": {name: [each[name]["loss"] for each in rounds] for name in processes},
    }
    print(json.dumps(figures, indent=1))
    record.save(record.RESULTS / "ppo_speed.json", **figures)


main()
