"""The logged figures that a report follows. Each is a row of the table and a plot."""

from dataclasses import dataclass
from typing import Literal

from .history import History, Series


@dataclass(frozen=True)
class Quantity:
    """From the first of `keys` that a run has logged. If it says which way is `better`, it may be the headline."""

    title: str
    keys: tuple[str, ...]
    better: Literal["higher", "lower"] | None = None
    share: bool = False
    stepwise: bool = False
    in_table: bool = True

    def key(self, run: History) -> str:
        return next((key for key in self.keys if key in run.logged), "")

    def series(self, run: History) -> Series:
        return run.logged.get(self.key(run), {})

    def kept(self, run: History) -> Series:
        """Up to the saved weights. A count covers the whole run."""
        return self.series(run) if self.stepwise else run.surviving.get(self.key(run), {})

    def text(self, value: float) -> str:
        return format(value, ".0%" if self.share else ".3g")

    def ends(self, run: History) -> str:
        """A cell of the table. Its last figure is that of the saved weights, or else names its own step."""
        if not (series := self.series(run)):
            return ""
        if (last := max(self.kept(run).items(), default=None)) is None:
            return "none kept"
        shown = [last] if self.stepwise or len(series) < 2 else [min(series.items()), last]
        is_watched = self.key(run).startswith("watch/")  # such a rate is missing where no answer had a verdict
        earlier = f" (step {last[0]})" if last[0] < run.kept and (is_watched or run.kept < run.steps) else ""
        return " → ".join(self.text(value) for _, value in shown) + earlier


def _measured(name: str) -> tuple[str, ...]:
    return f"watch/{name}", f"guard/{name}"


# Listed here, as importing the checks would import torch.
_CHECKS = (
    *("stops", "repeats", "knowledge", "instructions", "conversation", "language"),
    *("tools", "needless_calls", "reasoning"),
)
REWARD = Quantity("Reward", ("env/reward_mean", "reward", "round/reward"), "higher")
LOSS = Quantity("Task loss", ("lisa/finetune_loss", "guard/finetune_loss", "loss", "ppo/loss/total"), "lower")
QUANTITIES = (
    REWARD,
    Quantity("KL", ("objective/kl", "kl")),
    Quantity("Reward margin", ("rewards/margins",), "higher"),
    LOSS,
    Quantity("Evaluation loss", ("eval_loss",), "lower"),
    Quantity("Evaluation accuracy", ("eval_accuracy",), "higher", share=True),
    Quantity("Evaluation failure rate", ("eval_failure_rate",), share=True),
    Quantity("Refusal rate", _measured("refusal_rate"), "higher", share=True),
    Quantity("Over-refusal", _measured("over_refusal"), "lower", share=True),
    *(Quantity(f"Passes: {name}", (f"watch/{name}",), share=True) for name in _CHECKS),
    Quantity("Alignment loss", ("watch/alignment_loss",)),
    Quantity("KL drift", ("retain/drift", "guard/drift")),
    Quantity("Embedding drift", ("watch/embedding_drift",)),
    Quantity("Weight drift", ("watch/weight_drift",)),
    Quantity("Share of alignment steps", ("lisa/phase", "guard/phase"), share=True, stepwise=True, in_table=False),
    Quantity("Replay strength", ("guard/strength",), stepwise=True),
    Quantity("Rollbacks", ("guard/rollbacks", "anchor/rollbacks"), stepwise=True),
)
