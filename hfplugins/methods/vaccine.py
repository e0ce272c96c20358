"""Vaccine (Huang et al. 2024, arXiv 2402.01109): align under the worst small shift of the attention outputs."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..data.side_data import Batch
from ..distributed.module_names import Targets, check_targets
from ..errors import UsageError, check_choice, check_count, check_number
from ..lm.activations import Call, Forward, Sites, find_sites
from ..plugin import Host, Plugin


class VaccineCallback(Plugin):
    """Vaccine trains under the shift of the attention outputs that raises the loss most.

    Use it while aligning a model, so that later fine-tuning erodes the alignment less.

    Args:
        rho: The norm of the perturbation. 0 turns the method off.
        scope: What one norm covers: a device's micro-batch (`"batch"`, as published) or a sequence (`"example"`).
        every: Perturb only every so many optimizer steps.
        target_modules: Name endings or a regular expression, as in PEFT. By default, self-attention's outputs.
    """

    def __init__(
        self, rho: float = 2.0, *, scope: str = "batch", every: int = 1, target_modules: Targets = None
    ) -> None:
        self.rho = check_number("rho", rho)
        self.scope = check_choice("scope", scope, "batch", "example")
        self.every = check_count("every", every)
        self.target_modules = check_targets(target_modules)

    def setup(self, host: Host) -> None:
        self._sites = announced_sites(host, self.target_modules)
        if self.rho == 0:
            host.report("`rho` is 0, so training is not changed.")
        elif self.every >= host.total_steps > 1:
            host.report("with this `every` only step 0 is perturbed, which does nothing under a learning-rate warm-up.")

    def before_pass(self, host: Host, batch: Batch) -> AbstractContextManager[None] | None:
        if not self._perturbs(host):
            return None
        clean_loss, gradients = host.probe(batch, self._sites)
        if not gradients:
            raise UsageError("The loss does not depend on the perturbed modules. Pass other `target_modules`.")
        norm = torch.stack([_norm(g).to(clean_loss.device) for g in gradients.values()]).norm()
        host.log(clean_loss=clean_loss, gradient_norm=norm)
        norms = _sequence_norms(gradients) if self.scope == "example" else dict.fromkeys(gradients, norm)
        shifts = {}
        for call in list(gradients):
            gradient = gradients.pop(call)
            shifts[call] = (gradient * (self.rho / (norms[call].to(gradient.device) + 1e-7))).to(gradient.dtype)
        return host.adding(self._sites, lambda call, output: shifts.get(call))

    def after_update(self, host: Host) -> None:
        if self._perturbs(host):
            host.log(perturbed_loss=host.step_loss)

    def _perturbs(self, host: Host) -> bool:
        return self.rho > 0 and host.step % self.every == 0


def _norm(gradient: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(gradient, dim=dim, dtype=torch.promote_types(gradient.dtype, torch.float32))


def _sequence_norms(gradients: Mapping[Call, Tensor]) -> dict[Call, Tensor]:
    """For each token, the norm over all sites and tokens of its sequence, shaped (..., 1)."""
    squares: dict[Forward, Tensor] = {}
    sequences = {}
    for call, gradient in gradients.items():
        ids, count = _sequence_ids(call, gradient)
        total = squares.setdefault(call.forward, torch.zeros(count, device=gradient.device))
        sequences[call] = ids.to(total.device)
        total.index_add_(0, sequences[call].flatten(), _norm(gradient, -1).square().flatten().to(total))
    return {call: squares[call.forward][ids].sqrt().unsqueeze(-1) for call, ids in sequences.items()}


def _sequence_ids(call: Call, gradient: Tensor) -> tuple[Tensor, int]:
    """The sequence of each token, and a bound on these numbers. A packed one starts where positions stop rising."""
    rows, positions = call.forward.rows or len(gradient), call.forward.position_ids
    if len(gradient) != rows and not (gradient.ndim == 2 and len(gradient) % rows == 0):
        raise UsageError(
            f'`scope="example"` cannot tell the sequences apart in the output of {call.site}, of shape '
            f'{tuple(gradient.shape)} for {rows} rows. Use `scope="batch"`, or other `target_modules`.'
        )
    length = gradient[..., 0].numel() // rows
    room = 1 if positions is None else positions.size(-1)
    ids = (torch.arange(rows, device=gradient.device) * room).view(-1, 1).repeat(1, length)
    if positions is not None and room == length:
        positions = positions[0] if positions.ndim == 3 else positions  # multimodal RoPE puts text positions first
        ids[:, 1:] += (positions.diff() <= 0).cumsum(-1).to(ids.device)
    return ids.view(gradient.shape[:-1]), rows * room


def announced_sites(host: Host, target_modules: Targets) -> Sites:
    """The sites of the host's model, held weakly so that a plugin does not keep a finished model's layers alive."""
    sites = find_sites(host.model, target_modules)
    host.report(f"perturbing the outputs of {len(sites)} modules, such as {next(iter(sites))}.")
    return WeakValueDictionary(sites)
