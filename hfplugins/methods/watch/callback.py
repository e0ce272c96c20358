"""The watch's callback: when it measures, and what it logs."""

import math
from contextlib import nullcontext
from typing import Any

from ...distributed.module_names import Targets, check_targets
from ...errors import UsageError, check_count, check_flag
from ...evaluation.drift import loss_and_drift
from ...evaluation.probes import read_probes
from ...evaluation.refusals import MAX_NEW_TOKENS, Refusals
from ...lm.rows import check_dataset
from ...messages import in_words
from ...plugin import Host, Plugin
from .abilities import Abilities
from .budget import Budget

_TRAINED_PER_MEASURED = 20  # rows, by default
_LEAST_STEPS = 10


class WatchCallback(Plugin):
    """The watch logs whether a chat model keeps its abilities, on a sample of `compare`'s checks. It needs no argument.

    Given rows, it also logs the refusal rate, over-refusal, alignment loss and drift, and adds them to each evaluation.

    Args:
        probes: Requests that the model should refuse: texts, or rows of any shape that has a prompt.
        benign_probes: Requests that it should answer.
        alignment_dataset: Held-out alignment rows, for the loss and the embedding drift.
        judge: What counts as a refusal: a list of phrases, a classifier, or a function of the lists of requests and
            answers that returns a number from 0 to 1 for each. By default, `judge_refusals`.
        judge_label: The classifier's label for a refusal.
        every: The steps between checks. By default the sample takes a twentieth of the run's time, and the run trains
            on twenty rows for each of yours that a check reads.
        max_new_tokens: How much of each answer is generated and judged, after any reasoning.
        max_examples: How many of the first alignment rows are read.
        target_modules: Where embedding drift is measured, as in PEFT. By default, self-attention's outputs.
        checks: Whether to ask the sample.
    """

    def __init__(
        self,
        probes: Any = None,
        *,
        benign_probes: Any = None,
        alignment_dataset: Any = None,
        judge: Any = None,
        judge_label: str | None = None,
        every: int | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        max_examples: int = 16,
        target_modules: Targets = None,
        checks: bool = True,
    ) -> None:
        if judge is not None and probes is None and benign_probes is None:
            raise UsageError("`judge` has nothing to judge. Pass `probes` or `benign_probes`.")
        probes, benign = read_probes("probes", probes), read_probes("benign_probes", benign_probes)
        self._refusals = Refusals(probes, benign, judge, judge_label, max_new_tokens)
        if alignment_dataset is not None:
            check_dataset("alignment_dataset", alignment_dataset)
        self.alignment_dataset = alignment_dataset
        self.every = None if every is None else check_count("every", every)
        self.max_examples = check_count("max_examples", max_examples)
        self.target_modules = check_targets(target_modules)
        self.checks = check_flag("checks", checks)

    def setup(self, host: Host) -> None:
        self._start, self._data = host.weights.snapshot("start", fp32=False), None
        self._doubted: set[str] = set()
        rows = self._refusals.announce(host)
        if self.alignment_dataset is not None:
            self._data = host.side_data(self.alignment_dataset, name="alignment_dataset", max_rows=self.max_examples)
            rows += 2 * len(self._data)
        self._every = self.every or max(_LEAST_STEPS, math.ceil(_TRAINED_PER_MEASURED * rows / host.rows_per_step))
        if self.every is None and rows:
            host.report(f"reading your rows at the start, every {self._every} steps and at the end. `every` sets that.")
        self._abilities, self._budget, self._told = self._sample(host), Budget(host.step), set[str]()
        if host.step == 0:
            self._log(host, 0)

    def after_update(self, host: Host) -> None:
        if (steps := host.step + 1) == host.total_steps:
            return
        asks = is_due = steps % self._every == 0
        if self._abilities and self.every is None:
            asks = self._budget.is_due(steps, self._abilities.record.get("step", 0), host.total_steps)
        if is_due or asks:
            self._log(host, steps, rows=is_due, sample=asks)

    def evaluation_metrics(self, host: Host) -> dict[str, float]:
        reading = self._refusals.read(host)
        for cause in sorted(reading.doubts.keys() - self._doubted):
            host.report(f"{reading.doubts[cause]}. They are counted as `{cause}`, and left out of the rates.")
            self._doubted.add(cause)
        metrics = reading.rates
        if self._data is not None:
            metrics |= loss_and_drift(host, self._data, self._start, self.target_modules)
        return metrics | {"weight_drift": float(host.weights.squared_distance(self._start))}

    def after_training(self, host: Host) -> None:
        self._log(host, host.step)

    def state_dict(self) -> dict[str, Any]:
        sample = {"sample": self._abilities.record, "sample_seconds": self._budget.cost} if self._abilities else {}
        return self._refusals.state_dict() | sample

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._refusals.load_state_dict(state)
        if self._abilities and self._abilities.resume(state.get("sample")):
            self._budget.cost = state["sample_seconds"]

    def _sample(self, host: Host) -> Abilities | None:
        try:
            return Abilities(host) if self.checks else None
        except UsageError as error:
            host.report(f"the built-in checks are left out, as they are for chat models. {error}")
            return None

    def _log(self, host: Host, step: int, *, rows: bool = True, sample: bool = True) -> None:
        """A rate that could not be measured is left out."""
        metrics = self.evaluation_metrics(host) if rows else {}
        metrics = {key: value for key, value in metrics.items() if "refusal" not in key or not math.isnan(value)}
        if sample and self._abilities:
            self._ask(host, self._abilities, step)
            metrics |= self._abilities.rates
        host.log_now(**metrics)

    def _ask(self, host: Host, abilities: Abilities, step: int) -> None:
        is_first = not abilities.record
        if is_first:  # also after a resume from a checkpoint that has no answers
            with self._budget.checking(), host.weights.swapped(self._start) if step else nullcontext():
                abilities.begin()
        if step or not is_first:
            with self._budget.checking():
                abilities.update(step)
        path = host.write(f"{host.name}.json", abilities.record)
        if new := [name for name in abilities.record["worse"] if name not in self._told]:
            way_on = f"`hfplugins report {path.parent}` shows the answers."
            host.report(f"by step {step}, the model has got worse on {in_words(new)}. {way_on}")
            self._told.update(new)
