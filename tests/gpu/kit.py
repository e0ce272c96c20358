"""The device of this machine."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HERE = {"use_cpu": not HAS_GPU}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
