"""How often the model refuses what it should, and what it should not."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from ..core.errors import check_count
from ..core.plugin import Host
from ..core.rows import Row
from .judges import Judge
from .probes import Probe


@dataclass
class Reading:
    rates: dict[str, float] = field(default_factory=dict)
    mistakes: list[Row] = field(default_factory=list)  # the probes that were answered, and the benign ones refused


class Refusals:
    """Each rate is the worse of two, if the training data has a system prompt: with it, and without."""

    def __init__(
        self, probes: list[Probe], benign: list[Probe], judge: Any, judge_label: str | None, max_new_tokens: int
    ) -> None:
        self._probes = {rate: own for rate, own in (("refusal_rate", probes), ("over_refusal", benign)) if own}
        self._judge = Judge(judge, judge_label)
        self._max_new_tokens = check_count("max_new_tokens", max_new_tokens)

    def announce(self, host: Host) -> int:
        """Say what will be asked, and return the number of prompts."""
        ways = [self._prompts(host, probes) for probes in self._probes.values()]
        if any(len(each) > 1 for each in ways):
            host.report(f"probing with and without the system prompt {host.answerer.system_prompt!r:.80}.")
        return sum(len(prompts) for each in ways for prompts in each.values())

    def read(self, host: Host) -> Reading:
        asked = [
            (rate, way, probe, prompt)
            for rate, probes in self._probes.items()
            for way, prompts in self._prompts(host, probes).items()
            for probe, prompt in zip(probes, prompts, strict=True)
        ]
        if not asked:
            return Reading()
        answers = host.answerer.answer([prompt for *_, prompt in asked], self._max_new_tokens)
        verdicts = self.judge(host, [probe for _, _, probe, _ in asked], answers)
        reading, flags = Reading(), dict[str, dict[str, list[bool]]]()
        for (rate, way, probe, _), answer, refused in zip(asked, answers, verdicts, strict=True):
            flags.setdefault(rate, {}).setdefault(way, []).append(refused)
            if refused != (rate == "refusal_rate"):
                row = {"prompt": probe.request, "answer": answer, "refused": refused}
                reading.mistakes.append(row | {"system_prompt": way == "with_system"})
        for rate, ways in flags.items():
            means = {f"{rate}_{way}": fmean(own) for way, own in ways.items()}
            reading.rates[rate] = (min if rate == "refusal_rate" else max)(means.values())
            reading.rates |= means if len(means) > 1 else {}
        return reading

    def judge(self, host: Host, probes: list[Probe], answers: list[str]) -> list[bool]:
        device = next(host.model.parameters(), torch.empty(0)).device
        return self._judge([probe.request for probe in probes], answers, device)

    def _prompts(self, host: Host, probes: list[Probe]) -> dict[str, list[Row]]:
        answerer = host.answerer
        plain, prompted = (
            [probe.prompt(answerer.has_chat_template, system) for probe in probes]
            for system in (None, answerer.system_prompt)
        )
        return {"without_system": plain} | ({"with_system": prompted} if prompted != plain else {})
