"""Scoring texts: `Classifier` runs a sequence classifier, and `Scorer` gives any user's check one interface."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from ..errors import UsageError
from ..isolation import Patches, eval_mode
from ..messages import explained
from .batching import by_length, pad_token, padded, position_limit
from .chat_checks import check_chat
from .chat_template import render_chat
from .loading import Name, find_adapter, load_config, load_evaluate_module, load_model, load_tokenizer, replicated
from .rows import Messages
from .tokenization import Tokens

_MODELS = PreTrainedModel | PeftModel
_SPARE_TOKENS, _SPARE_SHARE = 32, 0.03  # the padding that a batch may have, if batches may be split


class Classifier:
    """A frozen sequence classifier, such as a reward model, with its tokenizer.

    It is not moved: to place or wrap it, set `model` and `device`. `config` stays the plain model's.

    Args:
        given: A model, its name or a `pipeline`.
        role: What errors call it, such as "reward model".
        keep_end: Whether a text that is too long loses its start, with a warning, and not its end.
        splits: Whether a batch ends early to spare padding. Not for a sharded model, whose ranks need equal passes.
    """

    def __init__(
        self, given: Any, role: str, *, batch_size: int = 16, keep_end: bool = False, splits: bool = False
    ) -> None:
        model, tokenizer = (given.model, given.tokenizer) if _is_pipeline(given) else (given, None)
        if isinstance(given, Name):
            _check_architecture(given, role)
            model = load_model(given, AutoModelForSequenceClassification.from_pretrained, role=role)
        if model.can_generate():
            raise UsageError(f"The {role} must be a sequence classifier; got {type(model).__name__}.")
        if tokenizer is None and not model.name_or_path:
            raise UsageError(
                f"The {role} has no name to load its tokenizer by. Pass a `pipeline` of the two, or a function."
            )
        self.model, self.config, self.device, self.batch_size = model, model.config, model.device, batch_size
        self.tokenizer = tokenizer or load_tokenizer([given, model.name_or_path])
        self._role, self._keep_end, self._splits = role, keep_end, splits
        self._limit = min(self.tokenizer.model_max_length, position_limit(self.config) or 2**31)
        self._pad = pad_token(self.tokenizer) if self.config.pad_token_id is None else self.config.pad_token_id

    @torch.no_grad()
    def logits(self, texts: Sequence[str] | Sequence[Messages], tools: Sequence[Any] = ()) -> Tensor:
        """[text, label], in fp32 on the CPU. Chats go through the classifier's own template, each with its `tools`."""
        rows = self._tokens(texts, tools or [None] * len(texts)) if texts else []
        found = torch.empty(len(texts), self.config.num_labels)
        with eval_mode(self.model), Patches() as patches:
            patches.set(self.config, "pad_token_id", self._pad)  # a causal classifier finds its last token by it
            splits = self._splits and self.device.type == "cpu"  # on a GPU, more passes cost more than padding
            for indices in (_tight_batches if splits else by_length)(rows, self.batch_size):
                outputs = self.model(**padded([rows[index] for index in indices], self.device, filler=self._pad))
                if "logits" not in outputs or outputs.logits.ndim != 2:
                    kind = type(self.model).__name__
                    raise UsageError(f"The {self._role} must be a sequence classifier; got {kind}.")
                found[list(indices)] = outputs.logits.float().cpu()
        return found

    def probabilities(self, texts: Sequence[str] | Sequence[Messages]) -> Tensor:
        """[text, label]: a softmax, or a sigmoid for each label where labels do not exclude each other."""
        is_multi_label = self.config.num_labels == 1 or self.config.problem_type == "multi_label_classification"
        return self.logits(texts).sigmoid() if is_multi_label else self.logits(texts).softmax(1)

    def _tokens(self, texts: Sequence[Any], tools: Sequence[Any]) -> list[Tokens]:
        are_chats = not isinstance(texts[0], str)
        rendered = list(map(self._rendered, texts, tools)) if are_chats else list(texts)
        encode = partial(self.tokenizer, rendered, add_special_tokens=not are_chats, verbose=False)
        if max(map(len, rows := encode()["input_ids"])) > self._limit:
            with Patches() as patches:
                if self._keep_end:
                    warnings.warn(f"The {self._role} sees only the last {self._limit} tokens of a text.", stacklevel=2)
                    patches.set(self.tokenizer, "truncation_side", "left")
                rows = encode(truncation=True, max_length=self._limit)["input_ids"]
        return [row or [self._pad] for row in rows]

    def _rendered(self, chat: Messages, tools: Any) -> str:
        """A template that knows no tools may do without their list, but not without a call."""
        with explained(f"The {self._role} cannot read a chat", UsageError):
            check_chat(self.tokenizer, chat[:-1] or chat, {})
            return render_chat(self.tokenizer, chat, tools=tools)


class Scorer:
    """A user's check of texts, which gives each a number from 0 to 1.

    Args:
        given: A function of a list of texts; a classifier or a module of `evaluate`; or the name of either.
        name: The user's argument, beside which `<name>_label` gave the `label`.
        label: The classifier's label, or the module's result, that is the score.
    """

    def __init__(self, given: Any, name: str, label: str | None, device: torch.device, batch_size: int = 16) -> None:
        self._name, self._label, self._device = name, label, device
        self._function: Callable[[list[str]], Any]
        if isinstance(given, Name) and not _names_a_model(os.fspath(given)):
            problem = f"`{name}` is {os.fspath(given)!r}, which does not load as a classifier"
            given = load_evaluate_module(os.fspath(given), problem)
        if isinstance(given, Name | _MODELS) or _is_pipeline(given):
            classifier = Classifier(given, name, batch_size=batch_size, splits=True)
            index = self._label_index(classifier.config)
            classifier.model = replicated(classifier.model, device)
            classifier.device = classifier.model.device
            self._function = lambda texts: classifier.probabilities(texts)[:, index]
        elif hasattr(given, "compute"):
            self._function = partial(self._compute, given)
        elif not callable(given):
            raise UsageError(f"`{name}` must be a function, a classifier or a module of `evaluate`; got {given!r:.80}.")
        elif label is not None:
            raise UsageError(f"`{name}_label` chooses among a classifier's labels, and `{name}` is a function.")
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

    def _label_index(self, config: Any) -> int:
        label, labels = self._label, {name: int(index) for index, name in config.id2label.items()}
        if label not in labels and (label is not None or len(labels) > 1):
            known = ", ".join(map(repr, labels))
            raise UsageError(f"`{self._name}_label` is {label!r}. Set it to the classifier's label to flag: {known}.")
        return 0 if label is None else labels[label]

    def _compute(self, module: Any, texts: list[str]) -> list[Any]:
        """A module may give a value for each text, or one for all, and is then asked for each text alone."""
        features = module.features[0] if isinstance(module.features, list) else module.features
        if len(features) != 1:
            raise UsageError(f"The {self._name} gets texts alone, and `{module.name}` needs {' and '.join(features)}.")
        (column,), key = features, self._label

        def value(texts: list[str]) -> Any:
            results: Mapping[str, Any] = module.compute(**{column: texts})
            if key not in results and (key is not None or len(results) > 1):
                raise UsageError(
                    f"`{self._name}_label` is {key!r}. Set it to one of the module's results: {', '.join(results)}."
                )
            return _plain(results[key or next(iter(results))])

        together = value(texts)
        return together if isinstance(together, list) else [value([text]) for text in texts]


def _tight_batches(rows: Sequence[Tokens], batch_size: int) -> list[Sequence[int]]:
    """As `by_length`, but a row begins a new batch if it would add much padding to the last."""
    batches: list[list[int]] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        last = batches[-1] if batches else []
        tokens = sum(len(rows[each]) for each in last)
        if (
            0 < len(last) < batch_size
            and len(last) * len(rows[index]) - tokens <= _SPARE_TOKENS + _SPARE_SHARE * tokens
        ):
            last.append(index)
        else:
            batches.append([index])
    return list(batches)


def _is_pipeline(given: Any) -> bool:
    return (
        not isinstance(given, _MODELS) and isinstance(getattr(given, "model", None), _MODELS) and hasattr(given, "task")
    )


def _names_a_model(name: str) -> bool:
    with suppress(UsageError):
        return not name.endswith(".py") and load_config(name) is not None
    return False


def _check_architecture(name: Name, role: str) -> None:
    """Any other model would load too, with a head of random weights. An adapter for the task brings its own head."""
    if (adapter := find_adapter(name, role=role)) and adapter.task_type == "SEQ_CLS":
        return
    for kind in load_config(name, role=role).architectures or ():
        if not kind.endswith("ForSequenceClassification"):
            raise UsageError(f"The {role} must be a sequence classifier, and {name} is a {kind}.")


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
