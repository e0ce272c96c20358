"""Rows of text for a model that does not generate: a classifier's texts with a label, or a masked model's text."""

from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..messages import listed
from .rows import Row

_TEXTS = ("text", "premise", "hypothesis", "question", "question1", "question2", "sentence", "sentence1", "sentence2")
_LABELS = ("label", "labels")
_TOKENISE = "Tokenise the rows as the training data is, into `input_ids` and `labels`."


def tokenize_for_encoder(tokenizer: Any, model: Any, limit: int | None, is_masked: bool, row: Row) -> Row:
    """A standard row's one or two texts as tokens. `was_cut` says whether they were longer than `limit`.

    An error's message goes on from "Row 3 cannot be used: ".
    """
    strings = [key for key, value in row.items() if isinstance(value, str) and key not in (*_LABELS, "idx", "id")]
    columns = [key for key in _TEXTS if key in strings] or strings
    if not 1 <= len(columns) <= 2:
        raise UsageError(f"of {listed(columns)}, one or two must be the text. Call them `sentence1` and `sentence2`.")
    texts, limit = [row[key] for key in columns], min(limit or tokenizer.model_max_length, tokenizer.model_max_length)
    tokens = dict(tokenizer(*texts, verbose=False))
    if was_cut := len(tokens["input_ids"]) > limit:
        tokens = dict(tokenizer(*texts, truncation=True, max_length=limit))
    if is_masked:  # the collator makes the labels
        return tokens | {"was_cut": was_cut}
    if not any(type(module).__name__.endswith("ForSequenceClassification") for module in model.modules()):
        raise UsageError(f"only a sequence classifier's or a masked model's text is tokenised here. {_TOKENISE}")
    if (label := next((row[key] for key in _LABELS if key in row), None)) is None:
        raise UsageError(f"a classifier needs a `label`, and it has {listed(k for k in row if row[k] is not None)}.")
    return tokens | {"labels": _label(label, model.config), "was_cut": was_cut}


def _label(given: Any, config: Any) -> Any:
    """A class's name comes before its number, since a file's labels 1 and 2 are the model's classes 0 and 1."""
    known = {str(name): index for name, index in config.label2id.items()}
    with suppress(ValueError, TypeError):
        if isinstance(given, list):
            return list(map(float, given))
        if config.num_labels == 1:
            return float(given)
        if (index := known.get(str(given).strip())) is not None or 0 <= (index := int(str(given))) < config.num_labels:
            return index
    raise UsageError(f"its label {given!r:.40} is none of the model's {listed(known)}, nor the number of one.")
