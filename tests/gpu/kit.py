"""The device of this machine."""

import pytest
import torch

from tests.contract.harness import backends

DEVICE = torch.device(backends.DEVICE)
HAS_GPU = DEVICE.type == "cuda"
HERE = {"use_cpu": not HAS_GPU}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
