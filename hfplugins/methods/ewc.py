"""Elastic weight consolidation (Kirkpatrick et al. 2017): hold the weights that the old behaviour depends on."""

from typing import Any

import torch

from ..data.side_data import check_unchanged, digest_of
from ..distributed.module_names import Targets, check_targets, match_modules
from ..distributed.weights import Shards
from ..errors import NonFiniteError, UsageError, check_choice, check_count, check_number
from ..lm.rows import check_dataset
from ..plugin import Host, Plugin


class EWCCallback(Plugin):
    """EWC adds `strength * sum(F * (w - w0)**2)` to the loss, where F is the Fisher information of the old behaviour.

    Use it while fine-tuning an aligned model, if every step must be on your own data.

    Args:
        fisher_dataset: Chat, prompt-completion or tokenised rows that show the behaviour to keep.
        strength: The factor of the penalty. 0 turns the method off.
        estimator: F is the mean squared gradient of single rows (`"example"`), or the sum of the squared gradients
            of evaluation-sized batches (`"batch_sum"`, as in the code released with Vaccine).
        max_examples: Estimate F on the first so many rows only.
        target_modules: Name endings or a regular expression, as in PEFT. By default, all trainable weights.
    """

    def __init__(
        self,
        fisher_dataset: Any,
        *,
        strength: float,
        estimator: str = "example",
        max_examples: int | None = None,
        target_modules: Targets = None,
    ) -> None:
        self.fisher_dataset = check_dataset("fisher_dataset", fisher_dataset)
        self.strength = check_number("strength", strength)
        self.estimator = check_choice("estimator", estimator, "example", "batch_sum")
        self.max_examples = None if max_examples is None else check_count("max_examples", max_examples)
        self.target_modules = check_targets(target_modules)
        self._source: dict[str, Any] = {}  # what the Fisher values that are kept were estimated from

    def setup(self, host: Host) -> None:
        names = self._held_weights(host)
        self._given = {"estimator": self.estimator, "digest": digest_of(self.fisher_dataset, self.max_examples)}
        self._estimated = False
        self._fisher = host.weights.keep("fisher", lambda: self._estimate(host, names))
        self._anchor = host.weights.snapshot("anchor", only=names)
        if set(self._fisher) != set(names):
            raise UsageError("EWC began on other weights than `target_modules` now selects. Go on with the same ones.")
        if host.step == 0 and self._source != self._given:  # another `train()`, with other rows
            with host.weights.swapped(self._anchor):
                self._fisher.update(self._estimate(host, names))
        if not self._estimated:
            host.report("going on with the Fisher values and the starting weights of the first run.")
        if self.strength == 0:
            host.report("`strength` is 0, so training is not changed.")

    def before_update(self, host: Host) -> None:
        if self.strength == 0:
            return
        strength, logs = 2 * self.strength, host.logs_step  # the penalty has no half
        pull = host.weights.pull(self._anchor, strength, self._fisher, measure="all" if logs else "nothing")
        if logs:
            host.log(
                penalty=pull.penalty,
                penalty_gradient_norm=pull.gradient_norm,
                task_gradient_norm=pull.task_gradient_norm,
            )

    def state_dict(self) -> dict[str, Any]:
        return dict(self._source)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._source = self._given | state
        check_unchanged("fisher_dataset", state.get("digest"), self._given["digest"])
        if state["estimator"] != self.estimator:
            raise UsageError(f"The checkpoint's Fisher values are from `estimator={state['estimator']!r}`. Keep that.")

    def _held_weights(self, host: Host) -> list[str]:
        if self.target_modules is None:
            return host.weights.names
        prefixes = tuple(f"{name}." if name else "" for name in match_modules(host.model, self.target_modules))
        if not (names := [name for name in host.weights.names if name.startswith(prefixes)]):
            raise UsageError(
                f"`target_modules={self.target_modules!r}` selects no trainable weight. The trainable ones have "
                f"names like {host.weights.names[0]}."
            )
        return names

    def _estimate(self, host: Host, names: list[str]) -> Shards:
        data = host.side_data(self.fisher_dataset, name="fisher_dataset", max_rows=self.max_examples)
        fisher = host.squared_gradients(data, names, per_row=self.estimator == "example")
        if self.estimator == "example":
            for values in fisher.values():
                values /= len(data)
        counts = {
            n: torch.stack([f.new_full((), f.numel()), f.count_nonzero().float(), f.sum()]) for n, f in fisher.items()
        }
        size, held, total = host.weights.sum(counts)
        if not total.isfinite():
            raise NonFiniteError("The gradients on `fisher_dataset` are not finite. Check its rows, or avoid fp16.")
        if held == 0:
            raise UsageError(
                "Every Fisher value is 0, so EWC would do nothing: the loss on `fisher_dataset` does not depend on "
                "the selected weights. This is so for the A matrices of a fresh LoRA adapter; select B too."
            )
        host.report(
            f"estimated on {len(data)} rows; {1 - held / size:.1%} of the Fisher values are 0 and hold nothing."
        )
        self._estimated, self._source = True, self._given
        return fisher
