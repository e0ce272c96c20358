"""Scoring options and generating answers, after the tuned context or a baseline's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from ..distributed import ranks
from ..distributed.parameters import is_partitioned
from ..distributed.passes import gathered_in_turn, release_gathered
from ..errors import check_choice
from ..lm.batching import position_limit
from ..lm.reasoning import REASONING_TOKENS, ReplyReader
from ..lm.tokenization import Tokens
from . import packing
from .config import ContextTuningConfig
from .formatting import Example, Format
from .model import TunedModel, embedded
from .packing import Prefix
from .task import Context

BaselineName = Literal["zero_shot", "icl"]
Baseline = BaselineName | None


class Answerer:
    """Every rank must make the same calls, and gets the answers to all rows."""

    def __init__(self, tuned: TunedModel, form: Format, context: Context, args: ContextTuningConfig) -> None:
        self.engine: Callable[[], Any] = lambda: None  # DeepSpeed's, once there is one
        self._tuned = tuned
        self._model = tuned.base_model
        self._format = form
        self._context = context
        self._args = args

    def option_losses(self, examples: Sequence[Example], baseline: Baseline) -> list[list[float]]:
        def score(prefix: Prefix, batch: Sequence[Example]) -> list[list[float]]:
            pairs = [(self._query(example, baseline), option) for example in batch for option in example.answers]
            losses = packing.token_losses(packing.logits_after(self._model, prefix, pairs), pairs).cpu()
            means = torch.stack([each.mean() for each in losses.split([len(option) for _, option in pairs])])
            return [each.tolist() for each in means.split([len(example.answers) for example in batch])]

        return self._over_batches(score, examples, baseline)

    def generate(self, examples: Sequence[Example], baseline: Baseline, ends: set[int]) -> list[str | None]:
        """None for an answer that never began, as the model reasoned for too long."""
        most, limit = self._args.max_answer_tokens, position_limit(self._model.config)
        used = 0 if baseline == "zero_shot" else len(self._context.tokens)

        def text(reader: ReplyReader) -> tuple[str | None, bool]:
            if (reply := reader.reply(most)).answer is None:
                return None, False
            return self._format.answer([token for token in reply.tokens if token not in ends])

        def write(prefix: Prefix, batch: Sequence[Example]) -> list[str | None]:
            queries, readers = (
                [self._query(each, baseline) for each in batch],
                [self._format.reader(ends) for _ in batch],
            )

            def take(index: int, token: int) -> bool:
                (reader := readers[index]).read(token)
                count = len(reader.tokens)
                if reader.ended or (limit and used + len(queries[index]) + count >= limit):
                    return False
                if reader.start is None:
                    return count < REASONING_TOKENS
                return count < reader.start + most and not text(reader)[1]

            packing.greedy(self._model, prefix, queries, take)
            return [text(reader)[0] for reader in readers]

        return self._over_batches(write, examples, baseline)

    def _over_batches(self, answer: Callable[..., list[Any]], examples: Sequence[Example], baseline: Baseline) -> Any:
        """The ranks split the batches, but for a partitioned model, which needs the same passes on all of them."""
        if baseline is not None:
            check_choice("baseline", baseline, "zero_shot", "icl")
        size, together = self._args.per_device_eval_batch_size, is_partitioned(self._model)
        starts = range(0, len(examples), size)
        own = starts if together else starts[ranks.index() :: ranks.count()]
        quiet = self._args.disable_tqdm or ranks.index() > 0 or len(own) == 1
        with self._running():
            prefix = self._prefix(baseline)
            found = {s: answer(prefix, examples[s : s + size]) for s in tqdm(own, leave=False, disable=quiet)}
        found = {start: batch for each in ranks.gather(found) for start, batch in each.items()}
        return [each for start in starts for each in found[start]]

    def _query(self, example: Example, baseline: Baseline) -> Tokens:
        return self._format.start + example.opening if baseline == "zero_shot" else example.question

    def _prefix(self, baseline: Baseline) -> Prefix:
        if baseline == "icl":
            return packing.prefix_of(self._model, embedded(self._model, self._context.tokens))
        return [] if baseline == "zero_shot" else self._tuned.prefix()

    @contextmanager
    def _running(self) -> Iterator[None]:
        engine = self.engine()
        with torch.no_grad(), gathered_in_turn(self._tuned) if engine is None else nullcontext():
            yield
        if engine is not None:
            release_gathered(engine)
