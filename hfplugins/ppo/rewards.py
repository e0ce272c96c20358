"""Rewards for `train()`: functions with the signature of TRL's GRPO, and reward models."""

import asyncio
import inspect
import itertools
import math
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from ..distributed import ranks
from ..distributed.engine import Engine
from ..errors import UsageError
from ..integration.logs import Means
from ..lm.batching import position_limit
from ..lm.loading import Name, load_tokenizer


@dataclass
class _RewardModel:
    """A classifier with one output, which scores the prompt and completion together."""

    model: nn.Module
    tokenizer: Any
    device: torch.device
    batch_size: int
    limit: int  # of tokens

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        whole = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        chat = not isinstance(whole[0], str)
        texts = self.tokenizer.apply_chat_template(whole, tokenize=False) if chat else whole
        scores = []
        options = {"padding": True, "padding_side": "right", "add_special_tokens": not chat}
        for chunk in ranks.groups(texts, self.batch_size):
            batch = self.tokenizer(chunk, return_tensors="pt", verbose=False, **options)
            if batch["input_ids"].size(1) > self.limit:
                warnings.warn(f"The reward model sees only the last {self.limit} tokens of a text.", stacklevel=2)
                batch = self.tokenizer(chunk, return_tensors="pt", truncation=True, max_length=self.limit, **options)
            scores += self.model(**batch.to(self.device)).logits[:, 0].tolist()
        return scores


class Rewards:
    """A sample's score is the sum of its rewards. A function may return None for a sample that it does not judge."""

    def __init__(self, given: Any) -> None:
        self._functions: dict[str, Any] = {}
        for function in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            if isinstance(function, Name):
                function = AutoModelForSequenceClassification.from_pretrained(os.fspath(function))
            if isinstance(function, PreTrainedModel | PeftModel):
                stem = function.name_or_path.rstrip("/").rpartition("/")[2]
                function = _reward_model(function)
            else:
                stem = _check_function(function)
            names = (f"{stem}_{number}" if number > 1 else stem for number in itertools.count(1))
            self._functions[next(name for name in names if name not in self._functions)] = function
        self._means = Means()

    def __bool__(self) -> bool:
        return bool(self._functions)

    def prepare(self, engine: Engine, batch_size: int) -> None:
        for function in self._functions.values():
            if isinstance(function, _RewardModel):
                function.model = engine.prepare_frozen(function.model)
                function.device, function.batch_size = engine.accelerator.device, batch_size

    def __call__(self, arguments: dict[str, Any]) -> tuple[list[float], dict[str, float]]:
        """The scores, and for the log each reward's mean over all ranks."""
        # `log_extra` fills a table of completions in TRL. There is none here, and its callers should still run.
        arguments = {**arguments, "log_metric": self._means.add, "log_extra": lambda *args, **kwargs: None}
        count = len(arguments["prompts"])
        # Under ZeRO-3 a model's pass is a collective, which an error in a function must not cut short.
        results = {name: f(**arguments) for name, f in self._functions.items() if isinstance(f, _RewardModel)}
        with ranks.failing_together():
            results |= {name: _call(f, arguments) for name, f in self._functions.items() if name not in results}
            columns = {name: _read(name, result, count) for name, result in results.items()}
            judged = [[reward for reward in row if reward is not None] for row in zip(*columns.values(), strict=True)]
            if [] in judged:
                raise UsageError(f"Sample {judged.index([])}: every reward function returned None for it.")
        for name, column in columns.items():
            for reward in column:
                if reward is not None:
                    self._means.add(f"rewards/{name}", reward)
        return [sum(row) for row in judged], self._means.drain()


def _reward_model(model: Any) -> _RewardModel:
    if model.can_generate() or model.config.num_labels != 1:
        raise UsageError(
            f"A reward model must be a sequence classifier with one output, and {model.name_or_path or 'this one'} "
            "is not. For a classifier with several labels, write a function that picks one."
        )
    if not model.name_or_path:
        raise UsageError("The reward model has no name to load its tokenizer by. Call it from a function instead.")
    tokenizer = load_tokenizer([model.name_or_path], truncation_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id  # a causal classifier finds its last token by it
    limit = min(tokenizer.model_max_length, position_limit(model.config) or 2**31)
    return _RewardModel(model, tokenizer, model.device, batch_size=1, limit=limit)


def _check_function(function: Any) -> str:
    """Its name."""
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
    """Those that the function takes."""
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
