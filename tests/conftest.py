"""Settings for all tests. They are made before torch is imported, and launched processes inherit them."""

import atexit
import gc
import importlib.metadata
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from .libraries import repair_old_libraries, skip_recipes_on_old_libraries

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models only lose time to threads
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
if "HFPLUGINS_TESTS" not in os.environ:  # the cache of Retain's rows is new for each run of the tests
    os.environ["HFPLUGINS_TESTS"] = os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["HF_ASSETS_CACHE"], ignore_errors=True)
# DeepSpeed looks for ninja on PATH, and pip puts it beside the interpreter.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent / "site"), str(Path(__file__).parents[1])])

# Gloo's I/O thread spins on a lock of the thread that it has just preempted. Under this policy, waking never preempts.
with suppress(AttributeError, OSError):  # only Linux has it
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

gc.set_threshold(100_000)  # importing the libraries makes a million objects and no garbage
importlib.metadata.metadata = cache(importlib.metadata.metadata)  # Accelerate parses PEFT's at every `unwrap_model`


def _use_one_gpu() -> None:
    """One process would spread over several by DataParallel. The Hub's kernels round otherwise, and need a network."""
    import torch

    if torch.cuda.device_count():  # which does not start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ.setdefault("USE_HUB_KERNELS", "NO")


repair_old_libraries()
skip_recipes_on_old_libraries()
_use_one_gpu()

pytest_plugins = ["tests.hub"]


def pytest_runtest_setup() -> None:
    """Every `train()` collects garbage, and walking the imported libraries takes four times as long as a tiny run."""
    gc.collect()
    gc.freeze()
