"""Keeping gradients alive through the 4-bit layers of bitsandbytes on a CPU.

Where the CPU has AVX-512 bf16, one pass in eval mode repacks such a layer for good, for a kernel with no backward.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

_REPACKS = "support_avx512bf16_for_cpu"


def keep_differentiable(model: nn.Module, set_attribute: Callable[[Any, str, Any], object] = setattr) -> None:
    for module in model.modules():
        if vars(module).get(_REPACKS):
            set_attribute(module, _REPACKS, False)
