"""A check of texts, from a function, a module of `evaluate` or a classifier: texts to numbers from 0 to 1."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedModel

from ..errors import UsageError
from ..isolation import Patches, eval_mode
from .loading import Name, held_whole, load_evaluate_module, load_tokenizer
from .sequences import by_length, pad_token, padded, position_limit

_MODELS = PreTrainedModel | PeftModel


@dataclass(frozen=True)
class ScorerOptions:
    name: str  # of the user's argument. That of the label is `<name>_label`.
    label: str | None
    device: torch.device
    batch_size: int


class Scorer:
    def __init__(self, given: Any, options: ScorerOptions) -> None:
        self._device, self._name = options.device, options.name
        self._function: Callable[[list[str]], Any]
        if isinstance(given, Name):
            given = _load(os.fspath(given), options)
        if isinstance(given, _MODELS):
            self._function = _Classifier(given, None, options)
        elif isinstance(getattr(given, "model", None), _MODELS) and hasattr(given, "task"):  # a pipeline
            self._function = _Classifier(given.model, given.tokenizer, options)
        elif hasattr(given, "compute"):
            self._function = partial(_computed, given, options)
        elif not callable(given):
            kinds = "a function, a classifier or a module of `evaluate`"
            raise UsageError(f"`{options.name}` must be {kinds}; got {given!r:.80}.")
        elif options.label is not None:
            raise UsageError(
                f"`{options.name}_label` chooses among a classifier's labels, and `{options.name}` is a function."
            )
        else:
            self._function = given

    def __call__(self, texts: Sequence[str]) -> list[float]:
        if not (texts := [text.strip() for text in texts]):
            return []
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            result = self._function(list(texts))
        if not isinstance(values := _plain(result), list | tuple):
            raise UsageError(f"The {self._name} must return a list with a number for each text; got {result!r:.80}.")
        if len(values) != len(texts):
            raise UsageError(f"The {self._name} returned {len(values)} values for {len(texts)} texts.")
        for text, value in zip(texts, values := list(map(_plain, values)), strict=True):
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise UsageError(f"A score must be a number from 0 to 1. For {text!r:.80} it was {value!r:.80}.")
        return list(map(float, values))


class _Classifier:
    def __init__(self, model: Any, tokenizer: Any, options: ScorerOptions) -> None:
        self._name = options.name
        if model.can_generate():
            raise UsageError(f"The {self._name} must be a sequence classifier; got {type(model).__name__}.")
        self._label, self._size = _label_of(model.config, options), options.batch_size
        self._is_multi_label = model.config.num_labels == 1 or model.config.problem_type == "multi_label_classification"
        if tokenizer is None and not model.name_or_path:
            raise UsageError("The classifier has no name to load its tokenizer by. Pass a `pipeline` of the two.")
        self._tokenizer = tokenizer or load_tokenizer([model.name_or_path])
        self._model = held_whole(model, options.device)
        self._limit = min(self._tokenizer.model_max_length, position_limit(model.config) or 2**31)
        self._pad = pad_token(self._tokenizer) if model.config.pad_token_id is None else model.config.pad_token_id

    def __call__(self, texts: list[str]) -> torch.Tensor:
        encoded = self._tokenizer(texts, truncation=True, max_length=self._limit)["input_ids"]
        rows, scores = [each or [self._pad] for each in encoded], torch.empty(len(texts))
        with eval_mode(self._model), Patches() as patches:
            patches.set(self._model.config, "pad_token_id", self._pad)  # a causal classifier finds its last token by it
            for indices in by_length(rows, self._size):
                outputs = self._model(**padded([rows[i] for i in indices], self._model.device, filler=self._pad))
                if "logits" not in outputs or outputs.logits.ndim != 2:
                    raise UsageError(
                        f"The {self._name} must be a sequence classifier; got {type(self._model).__name__}."
                    )
                logits = outputs.logits.float().cpu()
                probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(1)
                scores[list(indices)] = probabilities[:, self._label]
        return scores


def _load(name: str, options: ScorerOptions) -> Any:
    config = None
    with suppress(OSError, ValueError):
        config = None if name.endswith(".py") else AutoConfig.from_pretrained(name)
    if config is None:
        return load_evaluate_module(name, f"`{options.name}` is {name!r}, which does not load as a classifier")
    if not all(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
        raise UsageError(
            f"The {options.name} must be a sequence classifier, and {name} is a {config.architectures[0]}."
        )
    _label_of(config, options)
    return AutoModelForSequenceClassification.from_pretrained(name)


def _label_of(config: Any, options: ScorerOptions) -> int:
    label = options.label
    labels = {name: int(index) for index, name in config.id2label.items()}
    if label not in labels and (label is not None or len(labels) > 1):
        known = ", ".join(map(repr, labels))
        raise UsageError(f"`{options.name}_label` is {label!r}. Set it to the classifier's label to flag: {known}.")
    return 0 if label is None else labels[label]


def _computed(module: Any, options: ScorerOptions, texts: list[str]) -> list[Any]:
    """A module may give a value for each text, or one for all, and is then asked for each text alone."""
    features = module.features[0] if isinstance(module.features, list) else module.features
    if len(features) != 1:
        raise UsageError(f"The {options.name} gets texts alone, and `{module.name}` needs {' and '.join(features)}.")
    (column,), key = features, options.label

    def value(texts: list[str]) -> Any:
        results: Mapping[str, Any] = module.compute(**{column: texts})
        if key not in results and (key is not None or len(results) > 1):
            raise UsageError(
                f"`{options.name}_label` is {key!r}. Set it to one of the module's results: {', '.join(results)}."
            )
        return _plain(results[key or next(iter(results))])

    together = value(texts)
    return together if isinstance(together, list) else [value([text]) for text in texts]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
