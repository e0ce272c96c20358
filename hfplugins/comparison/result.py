"""The result of a comparison: the verdict on each check and on the whole, in the form of `compare.json`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..evaluation.paired import Outcome, measure_change, outcomes
from ..messages import in_words

FORMAT_VERSION = 1
_SUSPECT_LOSSES = 3  # prompts, which must also be half of those that the base model passes


@dataclass(frozen=True)
class Pair:
    """Both answers to one prompt. A score is from 0 to 1, or None where code could not tell."""

    prompt: str
    template: str
    expected: str
    base: str
    tuned: str
    base_score: float | None
    tuned_score: float | None

    @property
    def change(self) -> float | None:
        return None if self.base_score is None or self.tuned_score is None else self.tuned_score - self.base_score


class Scored(NamedTuple):
    name: str
    description: str
    pairs: list[Pair]


@dataclass(frozen=True)
class CheckResult:
    """The counts are of the `prompts` on which both answers have a score. `change` and `interval` are shares."""

    description: str
    verdict: Outcome
    prompts: int
    templates: int
    base: float
    tuned: float
    lost: int
    gained: int
    change: float
    interval: tuple[float, float]
    p_value: float  # of the loss, corrected for the number of checks
    answers: list[Pair]

    def losses(self) -> list[Pair]:
        """The lost prompts, with one from every template before a second from any."""
        turns: dict[str, int] = {}
        ranked = []
        for pair in (pair for pair in self.answers if (pair.change or 0) < 0):
            turns[pair.template] = turns.get(pair.template, 0) + 1
            ranked.append((turns[pair.template], pair))
        return [pair for _, pair in sorted(ranked, key=lambda each: each[0])]

    def cells(self) -> tuple[str, str, str, str]:
        """For a table: both counts, the prompts lost and gained, and the change with its interval."""
        change, low, high = (f"{round(100 * each):+d}".replace("+0", "0") for each in (self.change, *self.interval))
        base, tuned = (f"{round(each, 1):g} of {self.prompts}" for each in (self.base, self.tuned))
        return base, tuned, f"{self.lost} / {self.gained}", f"{change} ({low} to {high})"


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. `not_tested` has the reason for each check that is missing."""

    checks: dict[str, CheckResult]
    not_tested: dict[str, str]
    drift: dict[str, Any] | None
    loss: dict[str, Any] | None
    base: dict[str, Any]
    tuned: dict[str, Any]
    settings: dict[str, Any]
    versions: dict[str, str]
    date: str
    output_dir: str

    @property
    def worse(self) -> list[str]:
        """The names of the checks that got worse."""
        return self._named("worse")

    @property
    def exit_code(self) -> int:
        """0 if nothing got worse, 1 if something did, and 4 if no check could tell, or one that seems to have lost."""
        return 1 if self.worse else 0 if self._told and not self._suspect else 4

    @property
    def headline(self) -> str:
        if self.worse:
            return f"The tuned model is worse on {in_words(self.worse)}."
        if self._suspect:
            return f"The tuned model seems worse on {in_words(self._suspect)}, but too few prompts differ to be sure."
        return (
            f"Nothing got worse in {self._told} check{'s' * (self._told > 1)}."
            if self._told
            else "No check could tell."
        )

    @property
    def remarks(self) -> list[str]:
        """What the headline leaves out."""
        lists = {
            "Better": self._named("better"),
            "Too few to tell": self._named("too few to tell"),
            "Not tested": list(self.not_tested),
        }
        return [f"{label}: {in_words(names)}." for label, names in lists.items() if names]

    @property
    def verdict(self) -> str:
        return " ".join([self.headline, *self.remarks])

    @property
    def measures(self) -> list[str]:
        """A sentence on each figure that has no verdict."""
        found = []
        if loss := self.loss:
            bounds = " ({:+.3g} to {:+.3g})".format(*loss["interval"]) if loss["interval"] else ""
            found.append(
                f"The loss on your {loss['rows']} rows went from {loss['base']:.3g} to {loss['tuned']:.3g} per token, "
                f"a change of {loss['tuned'] - loss['base']:+.3g}{bounds}."
            )
        if drift := self.drift:
            found.append(f"The drift is {drift['kl_per_token']:.2g} nats per token, on {drift['prompts']} prompts.")
        return found

    def to_dict(self) -> dict[str, Any]:
        """As JSON, in which a figure that is not finite is null."""
        head = {"format_version": FORMAT_VERSION, "verdict": self.verdict, "exit_code": self.exit_code}
        return json.loads(json.dumps(head | asdict(self)), parse_constant=lambda _: None)

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"

    @property
    def _told(self) -> int:
        return len(self.checks) - len(self._named("too few to tell"))

    @property
    def _suspect(self) -> list[str]:
        """A check of a few templates cannot be significant even if all is lost, and that must not pass a gate."""
        undecided = self._named("too few to tell")
        falls = {name: self.checks[name].base - self.checks[name].tuned for name in undecided}
        return [name for name, fall in falls.items() if fall >= max(_SUSPECT_LOSSES, self.checks[name].base / 2)]

    def _named(self, outcome: Outcome) -> list[str]:
        return [name for name, check in self.checks.items() if check.verdict == outcome]


def judge_checks(checks: Sequence[Scored], tolerance: float) -> dict[str, CheckResult]:
    """Each must have a prompt on which both answers have a score."""
    kept = [[pair for pair in check.pairs if pair.change is not None] for check in checks]
    scores = [([p.base_score or 0 for p in pairs], [p.tuned_score or 0 for p in pairs]) for pairs in kept]
    changes = [measure_change(*own, [p.template for p in pairs]) for own, pairs in zip(scores, kept, strict=True)]
    results, verdicts = {}, outcomes(changes, tolerance)
    for check, pairs, own, change, (verdict, p_value) in zip(checks, kept, scores, changes, verdicts, strict=True):
        results[check.name] = CheckResult(
            check.description,
            verdict,
            prompts=len(pairs),
            templates=len({pair.template for pair in pairs}),
            base=sum(own[0]),
            tuned=sum(own[1]),
            lost=sum((pair.change or 0) < 0 for pair in pairs),
            gained=sum((pair.change or 0) > 0 for pair in pairs),
            change=change.mean,
            interval=change.interval,
            p_value=p_value,
            answers=check.pairs,
        )
    return results
