"""The device of this machine."""

import pytest

from tests.tiny import DEVICE

HAS_GPU = DEVICE.type != "cpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
