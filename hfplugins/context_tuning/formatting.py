"""From rows to tokens. Each piece is tokenised by itself, as in MetaICL."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core import ranks
from ..core.errors import UsageError
from ..core.trees import Tokens
from .config import ContextTuningConfig
from .rows import Row

_MOST_LISTED = 10


@dataclass(frozen=True)
class Example:
    """A row's tokens. `question` runs from its input to where an answer begins."""

    question: Tokens
    answers: list[Tokens]  # a demonstration's output, or each option, or none if it is to be generated


class Format:
    """A context is `start`, and then examples with `between` between them. One more `between` leads to a query."""

    def __init__(self, tokenizer: Any, args: ContextTuningConfig) -> None:
        self._tokenizer = tokenizer
        self._args = args
        self._reported: set[tuple[str, ...]] = set()
        head, tail = args.input_template.split("{input}")
        if args.use_chat_template:
            start, middle, between = _chat_pieces(tokenizer)
            self.start = self._encode(start)
        else:
            middle, between = args.output_separator, args.example_separator
            self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self.between = self._encode(between)
        self.before_input, self.after_input = self._encode(head), self._encode(tail + middle)
        self.stop = "" if args.use_chat_template else between.strip(" ")  # the text that ends a generated answer

    def demonstrations(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return self._examples(name, rows, [[str(row.output)] for row in rows])

    def queries(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return self._examples(name, rows, [row.options for row in rows])

    def answer(self, tokens: Tokens) -> tuple[str, bool]:
        """The text of generated tokens, and whether it has come to `stop`."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
        answer, stop, _ = text.partition(self.stop) if self.stop else (text, "", "")
        return answer.strip(), bool(stop)

    def describe(self) -> dict[str, Any]:
        """What it takes to write a query without this class."""
        return {
            "before_input": self.between + self.before_input,
            "after_input": self.after_input,
            "max_example_tokens": self._args.max_example_tokens,
            "stop": self.stop,
        }

    def _examples(self, name: str, rows: Sequence[Row], answers: Sequence[Sequence[str]]) -> list[Example]:
        """All options of a row see the same input, so the longest decides the cut."""
        limit, examples, cut = self._args.max_example_tokens, [], []
        for index, (row, texts) in enumerate(zip(rows, answers, strict=True)):
            tokens, own = self._encode(row.input), list(map(self._encode, texts))
            if not all([tokens, *own]):
                raise UsageError(f"Row {index} of `{name}`: the tokenizer has no tokens for one of its texts.")
            if (room := limit - max(map(len, own), default=0)) < 1:
                raise UsageError(
                    f"Row {index} of `{name}`: an answer of {limit - room} tokens leaves no room for the input. "
                    f"Raise `max_example_tokens`, which is {limit}."
                )
            cut += [index] * (len(tokens) > room)
            examples.append(Example(self.before_input + tokens[:room] + self.after_input, own))
        if cut and (these := tuple(rows[index].input for index in cut)) not in self._reported:
            self._reported.add(these)
            ranks.report(f"`{name}`: inputs are cut at their end to fit `max_example_tokens`, in {numbered(cut)}.")
        return examples

    def _encode(self, text: str) -> Tokens:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class Context:
    """The demonstrations in a row. `spans[i]` holds the positions of the i-th."""

    def __init__(self, form: Format, demonstrations: list[Example], args: ContextTuningConfig, config: Any) -> None:
        if len(demonstrations) == 1 and args.leave_one_out:
            raise UsageError(
                "There is a single demonstration, and `leave_one_out` hides it from itself, so nothing would train. "
                "Give two or more, or set `leave_one_out=False`."
            )
        self.tokens, self.spans = list(form.start), []
        for index, example in enumerate(demonstrations):
            begin = len(self.tokens)
            self.tokens += form.between * bool(index) + example.question + example.answers[0]
            self.spans.append(range(begin, len(self.tokens)))
        self.pairs = [(form.between + example.question, example.answers[0]) for example in demonstrations]
        self._between, self._new_tokens = len(form.between), args.max_new_tokens
        self._limit = getattr(config.get_text_config(), "max_position_embeddings", None)

    def require_room(self, name: str, examples: Sequence[Example]) -> None:
        lengths = [
            self._between + len(example.question) + max(map(len, example.answers), default=self._new_tokens)
            for example in examples
        ]
        if self._limit is None or len(self.tokens) + max(lengths) <= self._limit:
            return
        over = [index for index, length in enumerate(lengths) if len(self.tokens) + length > self._limit]
        fitting = sum(span.stop + max(lengths) <= self._limit for span in self.spans)
        raise UsageError(
            f"The context is too long: its {len(self.spans)} demonstrations have {len(self.tokens)} tokens, and with "
            f"{numbered(over)} of `{name}` (up to {max(lengths)} tokens) they exceed the model's {self._limit} "
            f"positions. The first {fitting} would fit. Use fewer, or lower `max_example_tokens`."
        )


def numbered(rows: Sequence[int]) -> str:
    more = f" and {len(rows) - _MOST_LISTED} more" if len(rows) > _MOST_LISTED else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_LISTED]))}{more}"


def _chat_pieces(tokenizer: Any) -> tuple[str, str, str]:
    """What the template writes before the first request, before a reply, and before a later request."""
    if not tokenizer.chat_template:
        raise UsageError("`use_chat_template` is set, and the tokenizer has no chat template.")
    turns = [{"role": role, "content": "\ue000"} for role in ("user", "assistant", "user")]
    pieces = re.split("\ue000", tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    if len(pieces) != len(turns) + 1:
        raise UsageError("The chat template drops or repeats turns. Write the format with `input_template` instead.")
    return pieces[0], pieces[1], pieces[2]
