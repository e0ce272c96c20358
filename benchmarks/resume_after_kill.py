"""Kill every kind of run at a random moment, repeat its command, and compare with a run that was left alone.

The launcher and all its ranks get SIGKILL together, as when a machine is taken away.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from hfplugins.checkpoints.checkpoint import list_checkpoints, was_completed
from hfplugins.cli.record import RECORD
from tests.cli.project import ROOT, distance
from tests.crashes.kinds import KINDS, run_folder, write_inputs

from . import record

BACKENDS = {
    "one process": [sys.executable],
    "ZeRO-3": ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml"],
}
AIMS = ("any moment", "a checkpoint's save", "the final save", "a checkpoint's save", "any moment")
RESULTS = ("audit.json", "guard.json", "prompts.json", "scores.json")
KILLS = {"one process": 21, "ZeRO-3": 9}


class Command:
    def __init__(self, folder: Path, kind: str, backend: str) -> None:
        self._folder, self._kind = folder, kind
        self._words = [*BACKENDS[backend], "-m", "hfplugins", "run", f"{kind}.yaml"]
        self._out, self._unbroken = folder / "out", folder / "unbroken" / f"{kind}, {backend}"

    def kill_and_repeat(self, aim: str, rng: random.Random) -> dict[str, Any]:
        if not self._unbroken.exists():
            self._run_unbroken()
        seconds = json.loads((self._unbroken / "seconds.json").read_text())
        while (left := self._kill(aim, rng, seconds)) is None:
            print("The run ended before the kill, so it is tried again.", flush=True)
        self._finish(self._start())
        ours, theirs = run_folder(self._out), run_folder(self._unbroken)
        results = [name for name in RESULTS if (theirs / name).exists()]
        same = all((ours / name).read_bytes() == (theirs / name).read_bytes() for name in results)
        return {"aim": aim, "left": left, "largest_difference": distance(ours, theirs), "same_results": same}

    def _run_unbroken(self) -> None:
        process = self._start(afresh=True)
        self._wait(process, self._record)
        began = time.monotonic()
        self._wait(process, lambda: self._record().get("finished"))
        (self._out / "seconds.json").write_text(json.dumps(time.monotonic() - began))
        self._finish(process)
        self._unbroken.parent.mkdir(exist_ok=True)
        self._out.rename(self._unbroken)

    def _kill(self, aim: str, rng: random.Random, seconds: float) -> str | None:
        """What the folder was left with, or None if the run was too quick."""
        process = self._start(afresh=True)
        self._wait(process, self._record)
        family = [launcher := psutil.Process(process.pid), *launcher.children(recursive=True)]
        if aim == "a checkpoint's save":
            self._wait(process, (run_folder(self._out) / f"checkpoint-{rng.randint(1, 6)}").exists)
        elif aim == "the final save":
            self._wait(process, lambda: self._record().get("saving"))
        time.sleep(rng.uniform(0, seconds if aim == "any moment" else 0.02))
        for member in reversed(family):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        psutil.wait_procs(family, timeout=5)
        return None if self._record()["finished"] else self._remains()

    def _remains(self) -> str:
        if self._record()["saving"]:
            return "an unfinished final save"
        if not (saved := list_checkpoints(run_folder(self._out))):
            return "no checkpoint"
        return f"{'a whole' if was_completed(saved[0]) else 'half of'} {saved[0].name}"

    def _record(self) -> dict[str, Any]:
        path = run_folder(self._out) / RECORD
        return json.loads(path.read_text()) if path.exists() else {}

    def _start(self, afresh: bool = False) -> subprocess.Popen:
        if afresh:
            shutil.rmtree(self._out, ignore_errors=True)
        environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        with (self._folder / "log.txt").open("w") as log:
            return subprocess.Popen(self._words, cwd=self._folder, env=environment, stdout=log, stderr=log)

    def _wait(self, process: subprocess.Popen, until: Callable[[], object]) -> None:
        while not until():
            if process.poll() is not None:
                return self._finish(process)
            time.sleep(0.005)

    def _finish(self, process: subprocess.Popen) -> None:
        if process.wait():
            raise SystemExit(f"{' '.join(self._words)} failed. Its output is in {self._folder / 'log.txt'}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resume_after_kill", description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/crashes"), help="where it keeps its place")
    folder = parser.parse_args().runs
    if not (folder / "recipes").exists():
        write_inputs(folder)
        (folder / "recipes").symlink_to(ROOT / "recipes")
    kills = []
    for number, backend in enumerate(BACKENDS):
        for index, kind in enumerate(islice(cycle(KINDS), KILLS[backend])):
            if not (path := folder / f"kill-{number}-{index}.json").exists():
                aim, rng = AIMS[(index + 2 * number) % len(AIMS)], random.Random(path.name)
                path.write_text(json.dumps(Command(folder, kind, backend).kill_and_repeat(aim, rng)))
            kills.append({"kind": kind, "backend": backend, **json.loads(path.read_text())})
            print(kills[-1], flush=True)
    record.save(record.RESULTS / "resume_after_kill.json", kills=kills)
    if wrong := [kill for kill in kills if kill["largest_difference"] or not kill["same_results"]]:
        raise SystemExit(f"{len(wrong)} of {len(kills)} runs did not end as the unbroken one did.")


if __name__ == "__main__":
    main()
