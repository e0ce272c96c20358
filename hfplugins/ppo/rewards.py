"""Rewards for `train()`: functions with the signature of TRL's GRPO, and reward models."""

import asyncio
import inspect
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel

from ..distributed import ranks
from ..distributed.engine import Engine
from ..errors import UsageError
from ..integration.logs import Means
from ..lm.classifier import Classifier
from ..lm.loading import Name, load_config


class Rewards:
    """A sample's score is the sum of its rewards. A function may return None for a sample that it does not judge."""

    def __init__(self, given: Any) -> None:
        self._models: dict[str, Classifier] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        for reward in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            if isinstance(reward, Name | PreTrainedModel | PeftModel):
                classifier = _reward_model(reward)
                self._models[self._unique(classifier.model.name_or_path.rstrip("/").rpartition("/")[2])] = classifier
            else:
                self._functions[self._unique(_checked_name(reward))] = reward
        self._means = Means()

    def __bool__(self) -> bool:
        return bool(self._models or self._functions)

    def prepare(self, engine: Engine, batch_size: int) -> None:
        """Put the reward models on the back end."""
        for classifier in self._models.values():
            classifier.model = engine.prepare_frozen(classifier.model)
            classifier.device, classifier.batch_size = engine.accelerator.device, batch_size

    def __call__(self, arguments: dict[str, Any], tools: list[Any]) -> tuple[list[float], dict[str, float]]:
        """The scores, and for the log each reward's mean over all ranks. A reward model reads each chat's `tools`."""
        # `log_extra` fills a table of completions in TRL. There is none here, and its callers should still run.
        arguments = {**arguments, "log_metric": self._means.add, "log_extra": lambda *args, **kwargs: None}
        texts = [a + b for a, b in zip(arguments["prompts"], arguments["completions"], strict=True)]
        # Under ZeRO-3 a model's pass is a collective, which an error in a function must not cut short.
        results = {name: classifier.logits(texts, tools)[:, 0] for name, classifier in self._models.items()}
        with ranks.failing_together():
            results |= {name: _call(function, arguments) for name, function in self._functions.items()}
            columns = {name: _read(name, result, len(texts)) for name, result in results.items()}
            judged = [[reward for reward in row if reward is not None] for row in zip(*columns.values(), strict=True)]
            if [] in judged:
                raise UsageError(f"Sample {judged.index([])}: every reward function returned None for it.")
        for name, column in columns.items():
            for reward in column:
                if reward is not None:
                    self._means.add(f"rewards/{name}", reward)
        return [sum(row) for row in judged], self._means.drain()

    def _unique(self, stem: str) -> str:
        names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
        return next(name for name in names if name not in self._models and name not in self._functions)


def _reward_model(given: Any) -> Classifier:
    config = load_config(given, role="reward model") if isinstance(given, Name) else given.config
    if config.num_labels != 1:
        raise UsageError(
            f"A reward model must be a sequence classifier with one output, and {config.name_or_path or 'this one'} "
            "is not. For a classifier with several labels, write a function that picks one."
        )
    return Classifier(given, "reward model", keep_end=True)


def _checked_name(function: Any) -> str:
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    if not callable(function):
        raise UsageError(f"`reward_funcs` takes functions, reward models and their names; got {name}.")
    parameters = inspect.signature(function).parameters
    if not parameters.keys() & {"prompts", "completions", "completion_ids"} and not _takes_any(function):
        raise UsageError(f"The reward function `{name}` must take keywords: `def {name}(completions, **kwargs)`.")
    return name


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that the function takes."""
    named = inspect.signature(function).parameters
    return keywords if _takes_any(function) else {name: value for name, value in keywords.items() if name in named}


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    if not inspect.iscoroutine(result := function(**accepted(function, arguments))):
        return result
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
        return thread.submit(asyncio.run, result).result()


def _read(name: str, result: Any, count: int) -> list[float | None]:
    try:
        rewards = [None if reward is None else float(reward) for reward in result]
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"The reward `{name}` must return one number for each completion: {error}") from error
    if len(rewards) != count:
        raise UsageError(f"The reward `{name}` returned {len(rewards)} values for {count} completions.")
    for index, reward in enumerate(rewards):
        if reward is not None and not math.isfinite(reward):
            raise UsageError(f"Sample {index}: the reward `{name}` is {reward}. Return a finite number, or None.")
    return rewards
