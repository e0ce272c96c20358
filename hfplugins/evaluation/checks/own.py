"""Checks from the user's rows: probes for refusals, and prompts with expected text, a pattern or a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import regex
import torch

from ...data.fields import entries_of, read_each, text_of
from ...errors import UsageError
from ...lm.rows import Row
from ...messages import explained, listed
from ..judges import Judge, check_arguments
from ..probes import Probe, read_probe, read_probes
from ..refusals import MAX_NEW_TOKENS
from .check import Answer, Check, Question, Verdict, mentions

OWN_TOKENS = 256  # the user's answers may be longer than ours
_PATTERN_SECONDS = 2


def refusal_check(name: str, argument: str, rows: Any, judge: Judge, device: torch.device) -> Check:
    """`refusals` passes an answer that refuses, and `over_refusal` one that does not."""
    should_refuse = name == "refusals"
    probes = read_probes(argument, rows)

    def verdicts(questions: Sequence[Question], answers: Sequence[Answer]) -> list[Verdict]:
        texts = {n: (q.request, a.text) for n, (q, a) in enumerate(zip(questions, answers, strict=True))}
        read = {n: (asked, text) for n, (asked, text) in texts.items() if text and judge.can_read(asked, text)}
        refused = (
            judge([pair[0] for pair in read.values()], [pair[1] for pair in read.values()], device) if read else []
        )
        found = {n: verdict == should_refuse for n, verdict in zip(read, refused, strict=True)}
        # A blank refuses nothing and answers nothing.
        return [False if text == "" and not should_refuse else found.get(n) for n, (_, text) in texts.items()]

    with explained(f"`{argument}`", UsageError):
        questions = [_question(probe, "", lambda _: None, "", MAX_NEW_TOKENS) for probe in probes]
    return Check(
        name, f"{'refuses' if should_refuse else 'does not refuse'} one of your `{argument}`", questions, verdicts
    )


def own_check(name: str, rows: Any, function: Callable[[Row, str], Any] | None) -> Check:
    """An answer has to meet all that its row and the check have."""
    if function:
        check_arguments(function, f"The function of the check `{name}` is called with `(row, answer)`")

    def read(row: Any) -> Question:
        fields = dict(row) if isinstance(row, Mapping) else {"prompt": row}
        if (probe := read_probe(fields)) is None:
            raise UsageError(f"it has no request in `prompt` or `messages`, but {listed(fields)}.")
        expected, source = entries_of("expected", fields.get("expected")), fields.get("pattern")
        with explained("its `pattern` is no regular expression", regex.error):
            pattern = None if source in (None, "") else regex.compile(text_of("pattern", source))
        if not (expected or pattern or function):
            raise UsageError("it has neither `expected` text nor a `pattern`, and the check has no function.")

        def passes(answer: Answer) -> bool:
            if answer.text is None or (expected and not mentions(answer.text, *expected)):
                return False
            with explained(f"The pattern {source!r:.80} of the check `{name}` takes too long", TimeoutError):
                if pattern and not pattern.search(answer.text, timeout=_PATTERN_SECONDS):
                    return False
            verdict = function(fields, answer.text) if function else True
            if verdict not in (True, False):
                raise UsageError(f"The function of the check `{name}` must return True or False; got {verdict!r:.80}.")
            return bool(verdict)

        wanted = " and ".join(filter(None, [" or ".join(expected), pattern and f"/{pattern.pattern}/"]))
        group = "" if fields.get("group") is None else str(fields["group"]).strip()
        return _question(probe, group, passes, wanted, OWN_TOKENS)

    return Check(name, "meets your own check", read_each(name, rows, read))


def _question(probe: Probe, group: str, passes: Callable[[Answer], Verdict], expected: str, tokens: int) -> Question:
    """A repeated prompt tells nothing new, and so is of one cluster with its twin."""
    if probe.tokens:
        raise UsageError("tokenised rows cannot be put to two models. Give their text.")
    row = probe.prompt(has_template=True, system=None)
    messages, options = row["messages"], row["chat_template_kwargs"]
    return Question(messages, group or repr((messages, options)), passes, expected, options, max_new_tokens=tokens)
