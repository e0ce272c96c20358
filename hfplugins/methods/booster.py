"""Booster (Huang et al. 2024, arXiv 2409.01586): align where a step toward unwanted answers gains little."""

from typing import Any

from ..errors import NonFiniteError, check_number
from ..lm.rows import check_dataset
from ..plugin import Host, Plugin


class BoosterCallback(Plugin):
    """Booster adds `strength * (h(w) - h(w - alpha * ∇h / ‖∇h‖))` to the loss.

    Use it while aligning a model, so that later fine-tuning on unwanted answers gains less.

    Args:
        harmful_dataset: Chat, prompt-completion or tokenised rows whose responses the model should not give. Their
            loss is h.
        strength: The paper's lambda. 0 turns the method off.
        alpha: The length of the simulated step, over all trainable weights.
    """

    def __init__(self, harmful_dataset: Any, *, strength: float = 5.0, alpha: float = 0.1) -> None:
        self.harmful_dataset = check_dataset("harmful_dataset", harmful_dataset)
        self.strength = check_number("strength", strength)
        self.alpha = check_number("alpha", alpha)

    def setup(self, host: Host) -> None:
        self._data = host.side_data(self.harmful_dataset, name="harmful_dataset")
        if self.strength == 0 or self.alpha == 0:
            host.report("`strength` or `alpha` is 0, so training is not changed.")

    def before_update(self, host: Host) -> None:
        if self.strength == 0 or self.alpha == 0:
            return
        batches, weights = self._data.draw(host.accumulation), host.weights
        loss, gradient = host.loss_and_gradient(batches)
        norm = weights.norm(gradient)
        if not norm.isfinite():  # the step would be taken in no direction, and the weights could not hold it
            raise NonFiniteError("The gradient on `harmful_dataset` is not finite. Check its rows, or avoid fp16.")
        with weights.shifted(gradient, -self.alpha / (norm + 1e-7), generator=host.generator):
            loss_after, gradient_after = host.loss_and_gradient(batches)
        for name, shard in gradient.items():
            shard.sub_(gradient_after.pop(name))
        weights.add_to_gradient(gradient, self.strength)
        host.log(penalty=self.strength * (loss - loss_after), harmful_loss=loss)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._data.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._data.position = state["position"]
