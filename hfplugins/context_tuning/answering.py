"""Scoring options and generating answers, after the tuned context or a baseline's."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from statistics import fmean
from typing import Any, Literal, TypeVar

import torch
from tqdm.auto import tqdm

from ..data.task_rows import Row, shared_options
from ..distributed import ranks
from ..distributed.parameters import is_partitioned
from ..distributed.passes import gathered_per_module, release_gathered
from ..errors import NonFiniteError, UsageError, check_choice
from ..lm import prefix_cache
from ..lm.batching import batched, position_limit
from ..lm.prefix_cache import Prefix
from ..lm.tokenization import Tokens
from .config import ContextTuningConfig
from .formatting import Example
from .model import TunedModel
from .task import Task

T = TypeVar("T")
BaselineName = Literal["zero_shot", "icl"]
Baseline = BaselineName | None


class Answerer:
    """A model with its tuned context, or a baseline's. Every rank must make the same calls, and gets all answers."""

    def __init__(
        self, tuned: TunedModel, task: Task, args: ContextTuningConfig, baseline: Baseline, deepspeed_engine: Any
    ) -> None:
        if baseline is not None:
            check_choice("baseline", baseline, "zero_shot", "icl")
        self._tuned, self._model, self._engine = tuned, tuned.base_model, deepspeed_engine
        self._task, self._args, self._baseline = task, args, baseline

    def option_losses(self, examples: Sequence[Example]) -> list[list[float]]:
        """For each example, each option's mean token loss."""
        return self._map_batches(self._option_losses, examples)

    def generate(self, examples: Sequence[Example]) -> list[str | None]:
        """The greedy answers. None for one that never began, as the model reasoned for too long."""
        return self._map_batches(self._generate, examples)

    def predict(
        self, rows: list[Row], examples: list[Example], *, require_finite: bool
    ) -> tuple[list[Any], dict[str, float]]:
        """Each row's best option or generated answer, and the metrics if all rows have an output."""
        losses = self.option_losses(examples) if rows[0].options else []
        if require_finite and not all(math.isfinite(loss) for own in losses for loss in own):
            raise NonFiniteError("Some option's loss is not finite. Lower `learning_rate`, or avoid fp16.")
        chosen: list[Any] = [row.options[own.index(min(own))] for row, own in zip(rows, losses, strict=False)]
        predictions = chosen or self.generate(examples)
        if any(row.output is None for row in rows):
            return predictions, {}
        known = ((row, own) for row, own in zip(rows, losses, strict=False) if row.output in row.options)
        right = [own[row.options.index(row.output)] for row, own in known]  # any other is of a class that is not known
        return predictions, compute_metrics(rows, predictions) | ({"loss": sum(right) / len(right)} if right else {})

    def _option_losses(self, prefix: Prefix, batch: Sequence[Example]) -> list[list[float]]:
        pairs = [(self._query(example), option) for example in batch for option in example.answers]
        losses = prefix_cache.token_losses(prefix_cache.logits_after(self._model, prefix, pairs), pairs).cpu()
        means = torch.stack([each.mean() for each in losses.split([len(option) for _, option in pairs])])
        return [each.tolist() for each in means.split([len(example.answers) for example in batch])]

    def _generate(self, prefix: Prefix, batch: Sequence[Example]) -> list[str | None]:
        form = self._task.format
        room = (position_limit(self._model.config) or math.inf) - (prefix[0][0].size(2) if prefix else 0)
        queries = list(map(self._query, batch))
        readers = [form.reader(self._model.generation_config.eos_token_id) for _ in batch]

        def goes_on(index: int, token: int) -> bool:
            reader = readers[index]
            reader.read(token)
            if reader.is_done(self._args.max_answer_tokens) or len(queries[index]) + len(reader.tokens) >= room:
                return False
            return reader.start is None or not form.answer(reader)[1]

        prefix_cache.greedy(self._model, prefix, queries, goes_on)
        return [form.answer(reader)[0] for reader in readers]

    def _map_batches(
        self, answer: Callable[[Prefix, Sequence[Example]], list[T]], examples: Sequence[Example]
    ) -> list[T]:
        """The ranks split the batches, but for a partitioned model, which needs the same passes on all of them."""
        batches = list(enumerate(batched(examples, self._args.per_device_eval_batch_size)))
        own = batches if is_partitioned(self._model) else ranks.split(batches)
        quiet = self._args.disable_tqdm or ranks.rank() > 0 or len(own) == 1
        with torch.no_grad(), gathered_per_module(self._tuned) if self._engine is None else nullcontext():
            prefix = self._prefix()
            found = {index: answer(prefix, batch) for index, batch in tqdm(own, leave=False, disable=quiet)}
        if self._engine is not None:
            release_gathered(self._engine)
        found = ranks.merge(found)
        return [each for index in sorted(found) for each in found[index]]

    def _query(self, example: Example) -> Tokens:
        return self._task.format.start + example.opening if self._baseline == "zero_shot" else example.question

    def _prefix(self) -> Prefix:
        if self._baseline == "icl":
            return prefix_cache.prefix_of(self._model, prefix_cache.embed(self._model, self._task.context.tokens))
        return [] if self._baseline == "zero_shot" else self._tuned.prefix()


def compute_metrics(rows: Sequence[Row], predictions: Sequence[str | None]) -> dict[str, float]:
    """Accuracy, and where all rows have the same options, macro-F1 over the classes that occur as outputs."""
    truths = [str(row.output) for row in rows]
    right = [truth for truth, prediction in zip(truths, predictions, strict=True) if truth == prediction]
    if (unanswered := sum(prediction is None for prediction in predictions)) == len(rows):
        raise UsageError("The model was still reasoning when it had to stop, so no answer began. Give rows `options`.")
    metrics = {"accuracy": len(right) / (len(rows) - unanswered)} | ({"unanswered": unanswered} if unanswered else {})
    if shared_options(rows):
        classes = dict.fromkeys(truths)
        metrics["macro_f1"] = fmean(2 * right.count(c) / (truths.count(c) + predictions.count(c)) for c in classes)
    return metrics
