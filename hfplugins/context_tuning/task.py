"""A task's rows as tokens, checked against the model's length before the model is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.task_rows import Row, inferred_classes, read_rows, shared_options
from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed
from ..lm.batching import position_limit
from ..lm.tokenization import Tokens
from .config import ContextTuningConfig
from .formatting import Example, Format

_MOST_LISTED = 20


class Context:
    """The demonstrations in a row. `spans[i]` holds the positions of the i-th, and `pairs[i]` is it as a query."""

    def __init__(self, form: Format, demonstrations: list[Example], ending: Tokens) -> None:
        self.tokens, self.spans = list(form.start), []
        for index, example in enumerate(demonstrations):
            begin = len(self.tokens)
            self.tokens += form.shown(example.question if index else example.opening) + example.answers[0]
            self.spans.append(range(begin, len(self.tokens)))
        self.pairs = [(example.question, example.answers[0] + ending) for example in demonstrations]

    def mask(self, pair: int, step: int, args: ContextTuningConfig) -> Tensor:
        """The positions that a pair sees in a step, whichever micro-batch and rank it is in."""
        generator = torch.Generator().manual_seed(derive_seed(args.seed, "token_dropout", step, pair))
        kept = torch.rand(len(self.tokens), generator=generator) >= args.token_dropout
        kept[: self.spans[0].start] = True
        if args.leave_one_out:
            kept[self.spans[pair].start : self.spans[pair].stop] = False
        return kept


class Task:
    """The demonstrations as `rows`, as `demonstrations` in `format`, and together as the `context`."""

    def __init__(
        self,
        train_dataset: Any,
        form: Format,
        args: ContextTuningConfig,
        model_config: Any,
        report: Callable[[str], None] = ranks.report,
    ) -> None:
        self._args, self._report = args, report
        self._reported: set[int] = set()  # hashes of the cut rows of each dataset
        self._last: tuple[list[Row], list[Example]] = [], []  # each baseline asks for the same rows
        self._limit = position_limit(model_config)
        self.format = form
        self.rows = read_rows("train_dataset", train_dataset, args)
        self.classes = shared_options(self.rows) or inferred_classes(self.rows, args)
        if len(self.rows) == 1 and args.leave_one_out:
            raise UsageError(
                "There is a single demonstration, and `leave_one_out` hides it from itself, so nothing would train. "
                "Give two or more, or set `leave_one_out=False`."
            )
        if self.classes and not self.rows[0].options:
            report(f"The rows have no options, and are scored as the classes {list(self.classes)}.")
        if form.doubles_spaces():
            report(
                "This tokenizer adds a space to each piece of the format. Without `tokenize_separately` it adds none."
            )
        self.demonstrations = form.demonstrations("train_dataset", self.rows)
        ending = [] if self.rows[0].options else form.ending  # an answer that is generated must learn to stop
        self.context = Context(form, self.demonstrations, ending)
        self._check_lengths("train_dataset", self.demonstrations, len(ending))

    def queries(
        self, name: str, dataset: Any, *, labelled: bool = False, free_text: bool = False
    ) -> tuple[list[Row], list[Example]]:
        """The checked rows of a dataset that is to be answered, and their tokens.

        If the classes were inferred, rows without options get them, unless their answers are to be `free_text`.
        """
        rows = read_rows(name, dataset, self._args, labelled=labelled)
        if not (free_text or rows[0].options or self.rows[0].options):
            rows = [replace(row, options=self.classes) for row in rows]
        if rows == self._last[0]:
            return self._last
        if not rows[0].options and all(row.output is not None for row in rows):
            self._require_reachable(name, rows)
        examples = self.format.queries(name, rows)
        self._check_lengths(name, examples)
        self._last = rows, examples
        return rows, examples

    def _require_reachable(self, name: str, rows: Sequence[Row]) -> None:
        """Raise unless a generated answer could be right."""
        form, most = self.format, self._args.max_answer_tokens
        if not form.ending:
            raise UsageError(
                f"The rows of `{name}` have no options, so their answers are generated, and a space does not show "
                "where one ends. Add options, set `example_separator` to a line break, or `use_chat_template`."
            )
        for row in rows:
            where, output = f"Row {row.number} of `{name}`", str(row.output)
            if form.stop_text and form.stop_text in output:
                raise UsageError(f"{where}: its output holds the separator {form.stop_text!r}, where an answer ends.")
            if (length := len(form.output(output))) > most:
                raise UsageError(f"{where}: its output has {length} tokens, and `max_answer_tokens` is {most}.")

    def _check_lengths(self, name: str, examples: Sequence[Example], more: int = 0) -> None:
        cut = [example for example in examples if example.is_cut]
        if cut and (key := hash(tuple((each.number, *each.question) for each in cut))) not in self._reported:
            self._reported.add(key)
            self._report(f"`{name}`: inputs are cut at their end to fit `max_example_tokens`, in {_numbered(cut)}.")
        new, used = self._args.max_answer_tokens, len(self.context.tokens)
        lengths = [len(each.question) + max(map(len, each.answers), default=new) + more for each in examples]
        if self._limit is None or used + max(lengths) <= self._limit:
            return
        over = [each for each, length in zip(examples, lengths, strict=True) if used + length > self._limit]
        fitting = sum(span.stop + max(lengths) <= self._limit for span in self.context.spans)
        raise UsageError(
            f"The context is too long: its {len(self.rows)} demonstrations have {used} tokens, and with "
            f"{_numbered(over)} of `{name}` (up to {max(lengths)} tokens) they exceed the model's {self._limit} "
            f"positions. The first {fitting} would fit. Use fewer, or cut inputs by `max_example_tokens`."
        )


def _numbered(examples: Sequence[Example]) -> str:
    numbers = sorted(example.number for example in examples)
    more = f" and {len(numbers) - _MOST_LISTED} more" if len(numbers) > _MOST_LISTED else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_LISTED]))}{more}"
