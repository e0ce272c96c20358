"""The figures that need a model's probabilities: its drift from the base, and its loss on the user's rows."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ..data.fields import read_each
from ..errors import UsageError
from ..evaluation.checks import Question
from ..evaluation.paired import interval
from ..lm.batching import position_limit
from ..lm.rows import Row, standard_row
from ..lm.tokenization import count_labels, tokenize_row, truncate
from .local import LocalModel

_DRIFT_PROMPTS, _DRIFT_TOKENS, _LARGEST = 64, 32, 5
MOST_ROWS, _MOST_TOKENS = 256, 4096  # of the user's dataset, and of one of its rows


class Drift:
    """The KL per token from the base model, along its own answers. `problem` says why there is none."""

    def __init__(self, base: LocalModel, tuned: LocalModel, questions: Sequence[Question], limit: int) -> None:
        self._base, self._tuned, self._limit = base, tuned, limit
        self._questions = questions[:: max(len(questions) // _DRIFT_PROMPTS, 1)][:_DRIFT_PROMPTS]
        self._prompts = [base.asker.tokens(each, limit) for each in self._questions]
        sizes = [model.config.get_text_config().vocab_size for model in (base, tuned)]
        self.problem = ""
        if base.config.is_encoder_decoder or tuned.config.is_encoder_decoder:
            self.problem = "it is not measured on an encoder-decoder."
        elif base.vocabulary != tuned.vocabulary or sizes[1] < sizes[0]:
            self.problem = "the models have different tokenizers."
        elif self._prompts != [tuned.problem(q, limit) or tuned.asker.tokens(q, limit) for q in self._questions]:
            self.problem = "the models have different chat templates, or tokenise them differently."

    def record(self) -> None:
        replies = self._base.replies(self._prompts, [self._limit] * len(self._prompts), private=False)
        answers = [(reply.reasoning + reply.tokens)[:_DRIFT_TOKENS] for reply in replies]
        self._rows = self._base.probabilities(list(zip(self._prompts, answers, strict=True)))

    def measure(self) -> dict[str, Any]:
        divergences = [max(each, 0.0) for each in self._tuned.divergences(self._base, self._rows)]
        largest = sorted(range(len(divergences)), key=lambda index: -divergences[index])[:_LARGEST]
        questions, limits = [self._questions[index] for index in largest], [self._limit] * len(largest)
        answers = (model.answers(questions, limits, private=False) for model in (self._base, self._tuned))
        return {
            "kl_per_token": fmean(divergences, [len(row.answer) for row in self._rows]),
            "prompts": len(divergences),
            "largest": [
                {"prompt": question.shown, "base": old.shown, "tuned": new.shown, "kl_per_token": divergences[index]}
                for index, question, old, new in zip(largest, questions, *answers, strict=True)
            ],
        }


class HeldOut:
    """Up to `MOST_ROWS` of the user's rows, evenly spread, in each model's own template."""

    def __init__(self, dataset: Any, base: LocalModel, tuned: LocalModel) -> None:
        places = iter(range(len(dataset))) if hasattr(dataset, "__len__") else iter(())

        def read(row: Any) -> dict[LocalModel, list[Row]] | None:
            if next(places) * MOST_ROWS % len(dataset) >= MOST_ROWS:
                return None
            return {model: _tokenized(row, model) for model in (base, tuned)}

        self._rows = list(filter(None, read_each("dataset", dataset, read)))
        # One divisor for both, since a loss per token of different tokenizers would not compare.
        self._sizes = [sum(_labels(each, base) for each in row[base]) for row in self._rows]

    def losses(self, model: LocalModel) -> list[float]:
        found = iter(model.losses([each for row in self._rows for each in row[model]]))
        return [sum(next(found) for _ in row[model]) for row in self._rows]

    def summary(self, base: Sequence[float], tuned: Sequence[float]) -> dict[str, Any]:
        changes, tokens = [new - old for old, new in zip(base, tuned, strict=True)], sum(self._sizes)
        bounds = interval(changes, self._sizes) if len(changes) > 1 else None
        return {"rows": len(changes), "base": sum(base) / tokens, "tuned": sum(tuned) / tokens, "interval": bounds}


def _tokenized(row: Any, model: LocalModel) -> list[Row]:
    if not isinstance(row, dict):
        raise UsageError(f"it must be a mapping; got {type(row).__name__}.")
    row = standard_row(row)
    if "chosen" in row:
        row = {**row, "completion": row["chosen"]} if "prompt" in row else {"messages": row["chosen"]}
    rows = tokenize_row(row, model.tokenizer, model.config.is_encoder_decoder)
    limit = min(position_limit(model.config) or _MOST_TOKENS, _MOST_TOKENS)
    rows = [truncate(each, limit, keep_end=False, labels_too=not model.config.is_encoder_decoder) for each in rows]
    if not sum(_labels(each, model) for each in rows):
        raise UsageError(f"it has no response within its first {limit} tokens.")
    return rows


def _labels(row: Row, model: LocalModel) -> int:
    return count_labels(row, shifted=not model.config.is_encoder_decoder) or 0
