"""Random Vaccine, the control in Huang et al. 2024 (arXiv 2402.01109): Gaussian noise where Vaccine perturbs."""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed.module_names import Targets, check_targets
from ..errors import check_number
from ..lm.activations import Call
from ..plugin import Host, Plugin
from .vaccine import announced_sites


class RandomVaccineCallback(Plugin):
    """Random Vaccine adds Gaussian noise to the attention outputs. It is Vaccine's control, and needs no second pass.

    Args:
        variance: The variance of the noise on each element. 0 turns the method off.
        target_modules: Name endings or a regular expression, as in PEFT. By default, self-attention's outputs.
    """

    def __init__(self, variance: float, *, target_modules: Targets = None) -> None:
        self.variance = check_number("variance", variance)
        self.target_modules = check_targets(target_modules)

    def setup(self, host: Host) -> None:
        self._sites = announced_sites(host, self.target_modules)
        if self.variance == 0:
            host.report("`variance` is 0, so training is not changed.")

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[None] | None:
        def noise(call: Call, output: Tensor) -> Tensor:
            # Drawn again from its key when a checkpointed layer is recomputed, so it is never stored.
            generator = host.generator(call.site, call.index, device=output.device)
            return torch.randn(output.shape, generator=generator, device=output.device) * math.sqrt(self.variance)

        return host.adding(self._sites, noise) if self.variance > 0 else None
