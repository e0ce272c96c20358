"""Shortens the start of each process that a test launches. `conftest.py` puts this folder on their path."""

import gc

from hfplugins.cli.imports import when_imported

gc.set_threshold(100_000)  # importing the libraries makes a million objects and no garbage

# DeepSpeed would spend over a minute compiling an operator that only inference uses.
when_imported("deepspeed.comm.torch", lambda module: setattr(module, "build_shm_op", lambda: None))
