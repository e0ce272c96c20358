"""The usual way of writing each method, as a baseline. These are right on one device without accumulation."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from hfplugins.lm.activations import find_sites
from hfplugins.lm.rows import Row

from .workload import collate


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def fisher_by_loop(model: nn.Module, rows: list[Row]) -> list[Tensor]:
    """One backward pass per row."""
    model.eval()
    parameters = trainable(model)
    sums = [torch.zeros_like(parameter) for parameter in parameters]
    for row in rows:
        loss = model(**{key: value.to(model.device) for key, value in collate([row]).items()}).loss
        for total, gradient in zip(sums, torch.autograd.grad(loss, parameters), strict=True):
            total.addcmul_(gradient, gradient)
    return [total / len(rows) for total in sums]


class LossTermTrainer(Trainer):
    """A quadratic penalty that autograd differentiates: Lisa's, or with `fisher_rows` EWC's."""

    def __init__(self, *args: Any, fisher_rows: list[Row] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._anchor = [parameter.detach().clone() for parameter in trainable(self.model)]
        self._fisher = fisher_by_loop(self.model, fisher_rows) if fisher_rows else None

    def compute_loss(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().compute_loss(model, *args, **kwargs)
        for index, parameter in enumerate(trainable(model)):
            squares = (parameter - self._anchor[index]).square()
            loss = loss + (squares * self._fisher[index] if self._fisher else squares).sum()
        return loss


class TwoBackwardsTrainer(Trainer):
    """Vaccine with a full backward pass, weight gradients included, for the perturbation."""

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        sites = find_sites(model, None).values()
        gradients: dict[nn.Module, Tensor] = {}

        def watch(site: nn.Module, inputs: Any, output: Tensor) -> None:
            output.register_hook(lambda gradient: gradients.update({site: gradient}))

        with ExitStack() as hooks:
            for site in sites:
                hooks.enter_context(site.register_forward_hook(watch))
            super().training_step(model, *args, **kwargs)
        model.zero_grad()
        factor = 2.0 / (torch.stack([gradient.norm() for gradient in gradients.values()]).norm() + 1e-7)
        with ExitStack() as hooks:
            for site in sites:
                hooks.enter_context(site.register_forward_hook(lambda s, _, output: output + factor * gradients[s]))
            return super().training_step(model, *args, **kwargs)
