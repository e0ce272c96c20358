"""From rows to tokens. A cache ends at a token, so a text is tokenised in pieces."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import UsageError
from ..core.trees import Tokens
from .config import ContextTuningConfig
from .rows import Row

# Behind a lead, SentencePiece adds no space to a piece. The first lead that the piece does not merge with is used.
_LEADS = ["0", "\n", ""]


@dataclass(frozen=True)
class Example:
    """A row's tokens, up to where an answer begins: as the `question` after another example, or as the `opening`."""

    number: int
    question: Tokens
    opening: Tokens
    answers: list[Tokens]  # a demonstration's output, or each option, or none if it is to be generated
    is_cut: bool


class Format:
    """A context is `start`, an opening with its answer, and then questions with theirs."""

    def __init__(self, tokenizer: Any, args: ContextTuningConfig) -> None:
        self._tokenizer = tokenizer
        self._args = args
        self._separately = args._tokenizes_separately()
        self._leads = [""] if self._separately else _LEADS
        head, tail = args.input_template.split("{input}")
        if args.use_chat_template:
            start, middle, between = _chat_pieces(tokenizer)
            start, space = self._last_space_off(start)
            self.start = self._plain(start)
        else:
            space, middle, between = "", args.output_separator, args.example_separator
            self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._first = self._last_space_off(space + head)
        (before, self._input_space), (after, self._output_space) = map(
            self._last_space_off, (between + head, tail + middle)
        )
        self._before, self._after = self._encode(before), self._encode(after)
        for text, tokens in ((before, self._before), (after, self._after)):
            if text and not tokens:
                raise UsageError(f"The tokenizer has no tokens for the separator {text!r}. Choose another.")
        # A generated answer ends where the next example would begin: at a special token, or else at that text.
        ending = self._encode(between.strip(" "))
        special = [token for token in ending[:1] if getattr(tokenizer.added_tokens_decoder.get(token), "special", 0)]
        self.stop_ids, self.stop_text = special, "" if special else between.strip(" ")
        beginnings = (self._before[:count] for count in range(len(self._before) + 1))
        self.ending = special or next((each for each in beginnings if self.stop_text in tokenizer.decode(each)), ending)

    def demonstrations(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return [self._example(name, row, [str(row.output)]) for row in rows]

    def queries(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return [self._example(name, row, row.options) for row in rows]

    def output(self, text: str) -> Tokens:
        return self._encode(self._output_space + text)

    def answer(self, tokens: Tokens) -> tuple[str, bool]:
        """The text of generated tokens, and whether it has come to `stop_text`."""
        text = self._tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
        answer, stop, _ = text.partition(self.stop_text) if self.stop_text else (text, "", "")
        return answer.strip(), bool(stop)

    def doubles_spaces(self) -> bool:
        """Whether pieces, tokenised separately, get spaces that the text does not have."""
        decode = self._tokenizer.decode
        return self._separately and decode(self._plain("a") + self._plain("a")) != decode(self._plain("aa"))

    def describe(self) -> dict[str, Any]:
        """What it takes to write a query without this class, and the settings that it came from."""
        settings = ("input_template", "output_separator", "example_separator", "use_chat_template")
        return {
            "before_input_ids": self._before,
            "after_input_ids": self._after,
            "input_prefix": self._input_space,
            "output_prefix": self._output_space,
            "leads": self._leads,
            "stop_ids": self.stop_ids,
            "stop_text": self.stop_text,
            **{name: getattr(self._args, name) for name in ("max_example_tokens", *settings)},
        }

    def _example(self, name: str, row: Row, texts: Sequence[str]) -> Example:
        """All options of a row see the same input, so the longest decides the cut."""
        limit, tokens = self._args.max_example_tokens, self._encode(self._input_space + row.input)
        if not all([tokens, *(answers := list(map(self.output, texts)))]):
            raise UsageError(f"Row {row.number} of `{name}`: the tokenizer has no tokens for one of its texts.")
        if (room := limit - max(map(len, answers), default=0)) < 1:
            raise UsageError(
                f"Row {row.number} of `{name}`: an answer of {limit - room} tokens leaves no room for the input. "
                f"Raise `max_example_tokens`, which is {limit}."
            )
        (head, space), begin = self._first, self._encode if self._args.use_chat_template else self._plain
        opening = begin(head) + (self._encode if head else begin)(space + row.input)[:room] + self._after
        return Example(row.number, self._before + tokens[:room] + self._after, opening, answers, len(tokens) > room)

    def _last_space_off(self, text: str) -> tuple[str, str]:
        """In running text, a space is part of the word after it."""
        return (text[:-1], " ") if text.endswith(" ") and not self._separately else (text, "")

    def _encode(self, text: str) -> Tokens:
        pairs = ((self._plain(lead), self._plain(lead + text)) for lead in self._leads)
        return next(tokens[len(start) :] for start, tokens in pairs if tokens[: len(start)] == start)

    def _plain(self, text: str) -> Tokens:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _chat_pieces(tokenizer: Any) -> tuple[str, str, str]:
    """What the template writes before the first request, before a reply, and before a later request."""
    if not tokenizer.chat_template:
        raise UsageError("`use_chat_template` is set, and the tokenizer has no chat template.")
    turns = [{"role": role, "content": "\ue000"} for role in ("user", "assistant", "user")]
    pieces = re.split("\ue000", tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
    if len(pieces) != len(turns) + 1:
        raise UsageError("The chat template drops or repeats turns. Write the format with `input_template` instead.")
    return pieces[0], pieces[1], pieces[2]
