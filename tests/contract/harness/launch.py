"""Running many jobs in one launch of real processes, since a launch costs as much as fifty tiny runs."""

import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from . import backends
from .case import Case

_REPOSITORY = Path(__file__).parents[3]
_START_SECONDS = 240
JOB_SECONDS = 180  # after which a job counts as hung


@dataclass(frozen=True)
class Job:
    """Every rank calls `function(case, folder, *arguments)`, and the test gets what each returned.

    A job that comes `after` another runs in new processes, in the other's folder.
    """

    function: Callable[..., Any]
    case: Case
    arguments: tuple[Any, ...] = ()
    after: "Job | None" = None

    @property
    def launch(self) -> tuple[str, int]:
        """The name and world size of the launch that this job shares with others, whatever their back ends."""
        return "resume" if self.after else "train", backends.world_size(self.case)

    def __str__(self) -> str:
        return "-".join(map(str, [self.case, *self.arguments]))


@dataclass
class Failure:
    report: str


class Launcher:
    """Knows the jobs of the selected tests, and runs a launch when the first of them is asked for."""

    def __init__(self, jobs: Iterable[Job], folder: Path) -> None:
        self._jobs = list(dict.fromkeys(j for job in jobs for j in (job.after, job) if j))
        self._folder = folder
        self._results: dict[Job, list[Any]] = {}
        self._launches = 0

    def __call__(self, job: Job) -> list[Any]:
        """What each rank returned."""
        self._finish(job)
        for each in filter(None, (job.after, job)):
            if reports := [result.report for result in self._results[each] if isinstance(result, Failure)]:
                pytest.fail("\n".join([f"{each.function.__name__}({each}) failed.", *reports]), pytrace=False)
        return self._results[job]

    def folder(self, job: Job) -> Path:
        return self._folder / f"job{self._jobs.index(job.after or job)}"

    def _finish(self, job: Job) -> None:
        while job not in self._results:  # a job that hangs or crashes ends its launch, and the rest get another
            waiting = [other for other in self._jobs if other.launch == job.launch and other not in self._results]
            for earlier in filter(None, (other.after for other in waiting)):
                self._finish(earlier)
            self._launch(sorted(waiting, key=lambda other: other.case.backend))

    def _launch(self, jobs: list[Job]) -> None:
        name, count = jobs[0].launch
        self._launches += 1
        folder = self._folder / f"launch{self._launches}-{name}"
        folder.mkdir()
        (folder / "jobs.pickle").write_bytes(pickle.dumps([(job, self.folder(job)) for job in jobs]))
        _run_ranks(folder, count, timeout=_START_SECONDS + JOB_SECONDS + 30 * len(jobs))
        for index, job in enumerate(jobs):
            paths = [result_path(folder, index, rank) for rank in range(count)]
            self._results[job] = [
                pickle.loads(path.read_bytes()) if path.exists() else _crash_report(folder, rank)
                for rank, path in enumerate(paths)
            ]
            if not all(path.exists() for path in paths):
                break
        if not (folder / "started").exists():  # another launch would fail in the same way
            self._results |= dict.fromkeys(jobs, self._results[jobs[0]])


def result_path(folder: Path, index: int, rank: int) -> Path:
    return folder / f"result{index}-rank{rank}.pickle"


def _run_ranks(folder: Path, count: int, timeout: float) -> None:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            environment = os.environ | {key: str(value) for key, value in place.items() if count > 1}
            log = stack.enter_context((folder / f"rank{rank}.log").open("w"))
            command = [sys.executable, "-u", "-m", f"{__package__}.worker", str(folder)]
            ranks.append(subprocess.Popen(command, cwd=_REPOSITORY, env=environment, stdout=log, stderr=log))
            stack.callback(ranks[-1].wait)
            stack.callback(ranks[-1].kill)
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
            if any(process.returncode for process in ranks):
                deadline = min(deadline, time.monotonic() + 3)  # for the other rank to say where it is
            time.sleep(0.1)


def _crash_report(folder: Path, rank: int) -> Failure:
    log = folder / f"rank{rank}.log"
    return Failure(f"Rank {rank} hung or died. The end of {log}:\n{log.read_text(errors='replace')[-5000:]}")
