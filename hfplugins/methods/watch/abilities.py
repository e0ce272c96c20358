"""A small sample of `compare`'s checks, held against the answers of step 0."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...errors import UsageError
from ...evaluation.checks import Answer, Question, built_in
from ...evaluation.checks.asking import LIMITS, Asker, needed_length
from ...evaluation.paired import measure_change, outcomes
from ...lm.batching import end_tokens
from ...lm.rows import Row
from ...lm.tool_calls import missing_libraries
from ...plugin import Host

FORMAT_VERSION = 1
_SAMPLE = 12  # questions for each ability


class Abilities:
    """`record` is both the state in a checkpoint and the content of `watch.json`.

    For each prompt it has the first and the latest answer, and the step since which a lost one has been lost.
    """

    def __init__(self, host: Host) -> None:
        """Raises `UsageError` if the model cannot be asked."""
        self._host, answerer = host, host.answerer
        if not answerer.has_chat_template:
            raise UsageError("The model has no chat template.")
        model, tokenizer = answerer.language_model, answerer.tokenizer
        self._asker = Asker(tokenizer, model.config, end_tokens(tokenizer, model.generation_config.eos_token_id))
        self._asker.tokens(built_in(_SAMPLE)["stops"].questions[0], LIMITS[0])
        self.record: Row = {}
        self._replies: dict[Any, Any] = {}  # of the present weights, since checks share their questions

    def begin(self) -> None:
        """Take the present answers as those of step 0."""
        self._replies, general = {}, built_in(_SAMPLE)["stops"].questions
        limit = needed_length(lambda limit: self._answers(self._askable(general, limit), limit), len(general))
        self.record = {"format_version": FORMAT_VERSION, "max_new_tokens": limit, "step": 0, "worse": [], "checks": {}}
        for name, (questions, answers, verdicts) in self._ask(list(built_in(_SAMPLE))).items():
            if name != "reasoning" or any(verdicts):
                self.record["checks"][name] = [
                    {"prompt": question.shown, "expected": question.expected, "lost_at": None}
                    | dict.fromkeys(("start", "latest"), answer.shown)
                    | dict.fromkeys(("start_passes", "latest_passes"), verdict)
                    for question, answer, verdict in zip(questions, answers, verdicts, strict=True)
                ]
        is_unread = "tools" not in self.record["checks"] and (upgrade := missing_libraries())
        if is_unread and self._askable(built_in(_SAMPLE)["tools"].questions, limit):
            self._host.report(f"the model's use of tools is not watched. {upgrade}")

    def resume(self, record: Row | None) -> bool:
        """Whether `record` could be taken over. One of another release may have other questions."""
        if not record or record.get("format_version") != FORMAT_VERSION:
            return False
        limit, checks = record["max_new_tokens"], built_in(_SAMPLE)
        for name, rows in record["checks"].items():
            questions = self._askable(checks[name].questions, limit) if name in checks else []
            if [each.shown for each in questions] != [row["prompt"] for row in rows]:
                return False
        self.record = record
        return True

    def update(self, step: int) -> None:
        """Ask again, and judge as `compare` does."""
        self._replies, changes = {}, {}
        for name, (questions, answers, verdicts) in self._ask(list(self.record["checks"])).items():
            pairs = []
            for row, question, answer, verdict in zip(
                self.record["checks"][name], questions, answers, verdicts, strict=True
            ):
                is_lost = row["start_passes"] and verdict is False
                row["lost_at"] = min(step, row["lost_at"] or step) if is_lost else None
                row |= {"latest": answer.shown, "latest_passes": verdict}
                if None not in (row["start_passes"], verdict):
                    pairs.append((row["start_passes"], verdict, question.template))
            if pairs:
                changes[name] = measure_change(*zip(*pairs, strict=True))
        found = zip(changes, outcomes(list(changes.values()), tolerance=0), strict=True)
        self.record |= {"step": step, "worse": [name for name, (outcome, _) in found if outcome == "worse"]}

    @property
    def rates(self) -> dict[str, float]:
        """The share of each check's latest answers that pass, of those that have a verdict."""
        judged = {
            name: [row["latest_passes"] for row in rows if row["latest_passes"] is not None]
            for name, rows in self.record["checks"].items()
        }
        return {name: sum(own) / len(own) for name, own in judged.items() if own}

    def _ask(self, names: Sequence[str]) -> dict[str, tuple[Sequence[Question], list[Answer], list[Any]]]:
        limit = self.record["max_new_tokens"]
        checks = [built_in(_SAMPLE)[name] for name in names]
        checks = [
            own for each in checks if (own := replace(each, questions=self._askable(each.questions, limit))).questions
        ]
        checks = [each for each in checks if not each.offers_tools or self._asker.response_template]
        self._answers([question for check in checks for question in check.questions], limit)  # in full batches
        answers = [self._answers(check.questions, limit) for check in checks]
        return {c.name: (c.questions, own, c.verdicts(own)) for c, own in zip(checks, answers, strict=True)}

    def _askable(self, questions: Sequence[Question], limit: int) -> list[Question]:
        found = []
        for question in questions:
            with suppress(UsageError):
                self._asker.tokens(question, question.max_new_tokens or limit)
                found.append(question)
        return found

    def _answers(self, questions: Sequence[Question], limit: int) -> list[Answer]:
        limits = [each.max_new_tokens or limit for each in questions]
        prompts = list(map(self._asker.tokens, questions, limits))
        keys = list(zip(map(tuple, prompts), limits, strict=True))
        if new := [key for key in dict.fromkeys(keys) if key not in self._replies]:
            replies = self._host.answerer.replies([list(p) for p, _ in new], [n for _, n in new], self._asker.stops)
            self._replies |= zip(new, replies, strict=True)
        return list(map(self._asker.answer, questions, prompts, [self._replies[key] for key in keys]))
