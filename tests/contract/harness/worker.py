"""One rank of a launch: it runs the jobs in turn and writes down what each returned or raised."""

import faulthandler
import gc
import os
import pickle
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch

import tests.conftest  # noqa: F401  for its settings

from . import backends
from .launch import JOB_SECONDS, Failure, result_path

_GRACE_SECONDS = 10


def main(folder: Path) -> None:
    rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
    if 0 < torch.cuda.device_count() < count:  # NCCL refuses ranks that share a GPU
        os.environ["LOCAL_RANK"] = "0"
        torch.distributed.init_process_group("gloo")
    (folder / "started").touch()
    faulthandler.enable()
    for index, (job, job_folder) in enumerate(jobs):
        print(f"--- {time.strftime('%X')}, {time.process_time():.1f} s of CPU: {job.function.__name__}({job})")
        gc.collect()
        gc.freeze()  # the libraries collect garbage many times per run, which would take longer than the run
        faulthandler.dump_traceback_later(JOB_SECONDS, exit=True)
        backends.reset()
        try:
            result = job.function(job.case, job_folder, *job.arguments)
        except (Exception, pytest.fail.Exception):
            result = Failure(f"Rank {rank}: {traceback.format_exc()}")
        partial = folder / f"partial-rank{rank}"
        partial.write_bytes(pickle.dumps(result))
        partial.replace(result_path(folder, index, rank))
        # Meet through files: after a failure on one rank, the other may be waiting in a collective.
        if isinstance(result, Failure):
            faulthandler.dump_traceback_later(_GRACE_SECONDS, exit=True)
        while not all(result_path(folder, index, other).exists() for other in range(count)):
            time.sleep(0.01)
    os._exit(0)  # tearing down dozens of engines and process groups takes seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]))
