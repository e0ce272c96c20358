"""Putting the same questions to both models: which can be asked, how long an answer may be, and the verdicts."""

from collections.abc import Sequence
from dataclasses import replace

from ..errors import UsageError
from ..evaluation.checks import Answer, Check, Question, built_in
from ..evaluation.checks.asking import LIMITS, needed_length
from ..lm.tool_calls import missing_libraries
from .local import LocalModel
from .remote import RemoteModel
from .result import Pair, Scored

Model = LocalModel | RemoteModel

_MORE_ROOM, _TRIED = 4, 12  # times the limit, and answers
_PILOT = 30  # questions, of which the base model must end half within the limit


class Examination:
    """`own` are the user's checks. Their prompts must suit the base model, where ours are left out if they do not."""

    def __init__(self, base: Model, tuned: Model, own: Sequence[Check], max_new_tokens: int | None) -> None:
        self._base, self._tuned, self._own, self._given = base, tuned, {c.name: c for c in own}, max_new_tokens
        self.limit = max_new_tokens or LIMITS[0]
        self.longer_limit: int | None = None
        self.not_tested: dict[str, str] = {}
        self.checks: dict[str, Check] = {}
        general = built_in()["knowledge"].questions[0]
        for model in (base, tuned):
            if problem := model.problem(general, self.limit):
                raise UsageError(f"The {model.role} `{model.name}` cannot be asked a short question: {problem}")
        for check in own:
            for index, question in enumerate(check.questions):
                if problem := self._obstacle(question):
                    raise UsageError(f"Row {index} of `{check.name}` cannot be used: {problem}")

    def plan(self) -> None:
        """Choose the length of answers and the questions, for which the base model answers a few."""
        self.limit = self._given or self._needed_length()
        for check in built_in().values():
            problems = list(map(self._obstacle, check.questions))
            questions = [each for each, problem in zip(check.questions, problems, strict=True) if not problem]
            if reason := self._unreadable_calls(check) if questions else problems[0]:
                self.not_tested[check.name] = reason
            else:
                self.checks[check.name] = replace(check, questions=questions)
        self.checks |= self._own

    def ask(self, model: Model) -> dict[str, list[Answer]]:
        """Each check's answers. All of ours go in one call, so that no batch runs short between checks."""
        found: dict[str, list[Answer]] = {}
        for private in (False, True):
            checks = [check for check in self.checks.values() if (check.name in self._own) == private]
            answers = iter(self._answers(model, [each for check in checks for each in check.questions], private))
            found |= {check.name: [next(answers) for _ in check.questions] for check in checks}
        if model is self._base and "reasoning" in found and not any(each.reasoning for each in found["reasoning"]):
            self.not_tested["reasoning"] = "the base model does not reason."
            del self.checks["reasoning"]
        return found

    def let_finish(self, base: dict[str, list[Answer]], tuned: dict[str, list[Answer]], tolerance: float) -> None:
        """A model that has become wordier is not one that never stops, so its answers that were cut get more room.

        A few are tried first, as a model that really never stops would use all of it.
        """
        general, limit = self.checks["stops"].questions, _MORE_ROOM * self.limit
        triples = list(zip(general, base["stops"], tuned["stops"], strict=True))
        if self._given or sum(old.ended - new.ended for _, old, new in triples) <= tolerance * len(general):
            return
        cut = [each for each, old, new in triples if old.ended > new.ended and not self._tuned.problem(each, limit)]
        tried = cut[:: max(len(cut) // _TRIED, 1)]
        if 2 * sum(each.ended for each in self._tuned.answers(tried, [limit] * len(tried), private=False)) <= len(
            tried
        ):
            return
        longer = self._tuned.answers(cut, [limit] * len(cut), private=False)
        whole, self.longer_limit = dict(zip((each.shown for each in cut), longer, strict=True)), limit
        for name, check in self.checks.items():
            if name not in self._own and name != "reasoning":
                pairs = zip(check.questions, tuned[name], strict=True)
                tuned[name] = [whole.get(question.shown, answer) for question, answer in pairs]

    def score(self, base: dict[str, list[Answer]], tuned: dict[str, list[Answer]]) -> list[Scored]:
        scored = []
        for name, check in self.checks.items():
            scores = ([None if v is None else float(v) for v in check.verdicts(each[name])] for each in (base, tuned))
            rows = zip(check.questions, base[name], tuned[name], *scores, strict=True)
            pairs = [Pair(q.shown, q.template, q.expected, old.shown, new.shown, *own) for q, old, new, *own in rows]
            if any(pair.change is not None for pair in pairs):
                scored.append(Scored(name, check.description, pairs))
            else:
                self.not_tested[name] = "no prompt has two answers that could be judged."
        return scored

    def _limit_of(self, question: Question) -> int:
        """The user's `max_new_tokens` holds for all, but lengthens no answer of which only the opening is read."""
        own = question.max_new_tokens or self.limit
        return min(own, self._given or own) if own < LIMITS[0] else self._given or own

    def _answers(self, model: Model, questions: Sequence[Question], private: bool) -> list[Answer]:
        """A question that only the base model takes is lost, as when the tuned one's template has dropped tools."""
        problems = [model.problem(each, self._limit_of(each)) for each in questions]
        asked = [each for each, problem in zip(questions, problems, strict=True) if not problem]
        answers = iter(model.answers(asked, list(map(self._limit_of, asked)), private=private) if asked else ())
        return [Answer(None, ended=False, problem=problem) if problem else next(answers) for problem in problems]

    def _needed_length(self) -> int:
        questions = built_in()["stops"].questions
        pilot = questions[:: len(questions) // _PILOT]

        def answers(limit: int) -> list[Answer]:
            asked = [each for each in pilot if not self._base.problem(each, limit)]
            return self._base.answers(asked, [limit] * len(asked), private=False)

        return needed_length(answers, len(pilot))

    def _obstacle(self, question: Question) -> str:
        """Why a question is put to neither model. What a server rejects is due to its settings, and not to training."""
        for model in (self._base, self._tuned):
            is_served = isinstance(model, RemoteModel)
            if (is_served or model is self._base) and (problem := model.problem(question, self._limit_of(question))):
                if "`tools`" in problem and not is_served:
                    return "the base model has no chat template that takes tools."
                return f"the {model.role} cannot be asked: {problem}"
        return ""

    def _unreadable_calls(self, check: Check) -> str:
        for model in (self._base, self._tuned) if check.offers_tools else ():
            is_asked = isinstance(model, LocalModel) and not model.problem(check.questions[0], 1)
            if is_asked and isinstance(model, LocalModel) and model.asker.response_template is None:
                way_out = missing_libraries() or "Save its tokenizer with a `response_template`."
                return f"the {model.role}'s calls cannot be parsed. {way_out}"
        return ""
