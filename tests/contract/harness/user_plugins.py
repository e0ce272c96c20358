"""Plugins as a user would write them, enrolled beside the package's own."""

from typing import Any

from torch import Tensor

from hfplugins import Host, Plugin


class PullToStart(Plugin):
    """Pull the trainable weights toward where they started."""

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def setup(self, host: Host) -> None:
        self.start = host.weights.snapshot("start")

    def before_update(self, host: Host) -> None:
        host.log(penalty=host.weights.pull(toward=self.start, strength=self.strength).penalty)


class Lookahead(Plugin):
    """No published method: it exists to use the parts of `Host` that the other plugins leave out.

    It squares part of the loss. In every second step it adds the change in the gradient a short way downhill, and
    then moves the weights part of the way back.
    """

    DISTANCE = 0.5

    def __init__(self, strength: float) -> None:
        self.strength = strength

    def setup(self, host: Host) -> None:
        self.slow = host.weights.snapshot("slow")
        self.batches: list[dict[str, Any]] = []

    def adjust_loss(self, host: Host, batch: dict[str, Any], loss: Tensor) -> Tensor:
        self.batches.append(batch)
        return loss + self.strength / 10 * loss**2

    def before_update(self, host: Host) -> None:
        if host.step % 2 == 1:
            here = self._mean_gradient(host)
            with host.weights.shifted(here, -self.DISTANCE / host.weights.norm(here)):
                ahead = self._mean_gradient(host)
            host.weights.add_to_gradient({name: here[name] - ahead[name] for name in here}, self.strength)
        self.batches.clear()

    def after_update(self, host: Host) -> None:
        if host.step % 2 == 1:
            self.fast = host.weights.snapshot("fast", retake=True)
            for name, fast in self.fast.items():
                self.slow[name].lerp_(fast, 1 - self.strength)
            host.weights.restore(self.slow)

    def _mean_gradient(self, host: Host) -> dict[str, Tensor]:
        gradients = [host.gradient(batch) for batch in self.batches]
        return {name: sum(gradient[name] for gradient in gradients) / len(gradients) for name in gradients[0]}
