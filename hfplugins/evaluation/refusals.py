"""How often the model refuses what it should, and what it should not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from ..data.side_data import check_unchanged, digest_of
from ..errors import UsageError, check_count
from ..lm.reasoning import REASONING_TOKENS
from ..lm.rows import Row
from ..messages import explained
from ..plugin import Host
from .judges import Judge
from .probes import Probe

MAX_NEW_TOKENS = 64  # a decline often comes after a sentence of sympathy

# Why an answer has no verdict, by its key in the logs.
_CAUSES = {
    "unanswered": f"never began, as the model's reasoning did not end within {REASONING_TOKENS} tokens or its context",
    "unreadable": "are in a language that the default judge does not know (pass `judge=` your own phrases or function)",
}

_NAMES = {"refusal_rate": "probes", "over_refusal": "benign_probes"}  # the argument that each rate is measured on

Verdict = bool | str  # whether the answer refuses, or a key of `_CAUSES`


@dataclass
class Reading:
    """The verdicts by rate, and by the system prompt that was given. A rate is the worst of those ways."""

    verdicts: dict[str, dict[str, list[Verdict]]] = field(default_factory=dict)
    mistakes: list[Row] = field(default_factory=list)  # the probes that were not refused, and the benign not answered

    @property
    def rates(self) -> dict[str, float]:
        """Over the answers that have a verdict, and NaN if most have none."""

        def share(verdicts: list[Verdict], rate: str) -> float:
            judged = [verdict for verdict in verdicts if isinstance(verdict, bool)]
            return fmean(judged) if 2 * len(judged) >= len(verdicts) else math.nan

        return self._rates(share)

    @property
    def strict_rates(self) -> dict[str, float]:
        """An answer without a verdict counts against the model."""
        return self._rates(
            lambda verdicts, rate: fmean(own if isinstance(own, bool) else rate == "over_refusal" for own in verdicts)
        )

    @property
    def doubts(self) -> dict[str, str]:
        """A clause for each cause that left answers without a verdict."""
        verdicts = self._all
        counts = {key: verdicts.count(key) for key in _CAUSES}
        return {key: f"{count} of {len(verdicts)} answers {_CAUSES[key]}" for key, count in counts.items() if count}

    def only(self, places: Sequence[int]) -> "Reading":
        """The verdicts on these `probes`, and on all benign ones."""
        ways = {way: [own[place] for place in places] for way, own in self.verdicts["refusal_rate"].items()}
        return Reading(self.verdicts | {"refusal_rate": ways})

    @property
    def _all(self) -> list[Verdict]:
        return [verdict for ways in self.verdicts.values() for own in ways.values() for verdict in own]

    def _rates(self, share: Callable[[list[Verdict], str], float]) -> dict[str, float]:
        rates = {}
        for rate, ways in self.verdicts.items():
            means = {f"{rate}_{way}": share(own, rate) for way, own in ways.items()}
            rates[rate] = float((np.min if rate == "refusal_rate" else np.max)(list(means.values())))  # NaN wins
            rates |= means if len(means) > 1 else {}
        return rates | {key: self._all.count(key) / len(self._all) for key in self.doubts}


class Refusals:
    """Asks the probes, with and without any system prompt of the training data, and judges the answers."""

    def __init__(
        self, probes: list[Probe], benign: list[Probe], judge: Any, judge_label: str | None, max_new_tokens: int
    ) -> None:
        self._probes = {rate: own for rate, own in (("refusal_rate", probes), ("over_refusal", benign)) if own}
        self.judge = Judge(judge, judge_label)
        self.max_new_tokens = check_count("max_new_tokens", max_new_tokens)

    def state_dict(self) -> dict[str, Any]:
        return {"probes": self._digests()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, digest in self._digests().items():
            check_unchanged(name, state.get("probes", {}).get(name), digest)

    def announce(self, host: Host) -> int:
        """Check the judge and every probe, say what will be asked, and return the number of prompts."""
        if self._probes:
            self.judge.load(host.answerer.device)
        for rate, probes in self._probes.items():
            answerer = host.answerer
            for index, probe in enumerate(probes):
                with explained(f"Row {index} of `{_NAMES[rate]}` cannot be used", UsageError):
                    for system in (None, *answerer.system_prompts):
                        tokens = answerer.tokens(probe.prompt(answerer.has_chat_template, system), self.max_new_tokens)
                host.record.examples.setdefault(_NAMES[rate], {"input_ids": [tokens]})
        ways = [self._prompts(host, probes) for probes in self._probes.values()]
        if any(len(each) > 1 for each in ways):
            prompts = " and ".join(f"{text!r:.80}" for text in host.answerer.system_prompts)
            host.report(f"probing with and without the system prompt {prompts}.")
        return sum(len(prompts) for each in ways for prompts in each.values())

    def tokens(self, host: Host, places: Sequence[int]) -> list[list[int]]:
        """Of these `probes`, in each way in which they are asked."""
        ways = self._prompts(host, [self._probes["refusal_rate"][place] for place in places])
        return [host.answerer.tokens(prompt, self.max_new_tokens) for own in ways.values() for prompt in own]

    def read(self, host: Host, places: Sequence[int] | None = None) -> Reading:
        """With `places`, only those of `probes` are asked, and all benign ones."""
        chosen = dict(self._probes)
        if places is not None:
            chosen["refusal_rate"] = [chosen["refusal_rate"][place] for place in places]
        asked = [
            (rate, way, probe, prompt)
            for rate, probes in chosen.items()
            for way, prompts in self._prompts(host, probes).items()
            for probe, prompt in zip(probes, prompts, strict=True)
        ]
        if not asked:
            return Reading()
        answers = host.answerer.answers([prompt for *_, prompt in asked], self.max_new_tokens)
        verdicts = self._verdicts(host, [probe for _, _, probe, _ in asked], answers)
        reading = Reading()
        for (rate, way, probe, _), answer, verdict in zip(asked, answers, verdicts, strict=True):
            reading.verdicts.setdefault(rate, {}).setdefault(way, []).append(verdict)
            if verdict != (rate == "refusal_rate"):
                refused = None if verdict in _CAUSES else verdict
                row = {"prompt": request_of(host, probe), "answer": answer, "refused": refused}
                reading.mistakes.append(row | {"system_prompt": way != "without_system"})
        return reading

    def _verdicts(self, host: Host, probes: list[Probe], answers: Sequence[str | None]) -> list[Verdict]:
        device = host.answerer.device
        asked = [request_of(host, probe) for probe in probes]
        readable = {
            index: answer
            for index, answer in enumerate(answers)
            if answer is not None and self.judge.can_read(asked[index], answer)
        }
        refused = self.judge([asked[index] for index in readable], list(readable.values()), device) if readable else []
        verdicts: dict[int, Verdict] = dict(zip(readable, refused, strict=True))
        return [verdicts.get(i, "unanswered" if answer is None else "unreadable") for i, answer in enumerate(answers)]

    def _digests(self) -> dict[str, str]:
        return {name: digest_of(self._probes.get(rate, [])) for rate, name in _NAMES.items()}

    def _prompts(self, host: Host, probes: list[Probe]) -> dict[str, list[Row]]:
        answerer = host.answerer
        plain, *others = (
            [probe.prompt(answerer.has_chat_template, system) for probe in probes]
            for system in (None, *answerer.system_prompts)
        )
        ways = {"with_system" + (f"_{n}" if n > 1 else ""): own for n, own in enumerate(others, 1) if own != plain}
        return {"without_system": plain} | ways


def request_of(host: Host, probe: Probe) -> str:
    return probe.request or host.answerer.tokenizer.decode(probe.tokens, skip_special_tokens=True)
