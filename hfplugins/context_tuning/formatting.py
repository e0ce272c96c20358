"""From rows to tokens. A cache ends at a token, so a text is tokenised in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..data.task_rows import Row
from ..errors import UsageError
from ..lm.batching import end_tokens
from ..lm.chat_template import generation_prompt
from ..lm.generation import close_reasoning
from ..lm.reasoning import ReplyReader
from ..lm.tokenization import LEADS, Tokens, encode, encode_chat, encode_piece
from .config import ContextTuningConfig

_PUBLISHED = ("{input}", " ", " ", False)  # the format of the paper and of MetaICL
_NO_LIMIT = 2**31  # a number, as readers of the saved format compute with it
_QUESTION = "What is 17 times 23?"  # at which a model that reasons by itself begins to


@dataclass(frozen=True)
class Example:
    """A row's tokens, up to where an answer begins: as the `question` after another example, or as the `opening`."""

    number: int
    question: Tokens
    opening: Tokens
    answers: list[Tokens]  # a demonstration's output, or each option, or none if it is to be generated
    is_cut: bool


class Format:
    """The tokens around a task's texts, which the config's separators or the chat template give.

        start | input, after, output | before, input, after, output | ... | before, input, after | answer, ending
                the opening            further demonstrations               a question

    `model` tells whether it opens reasoning by itself. `saved` is the `describe()` of a run that is to go on, and
    decides what the config leaves open.
    """

    def __init__(
        self, tokenizer: Any, args: ContextTuningConfig, model: Any = None, saved: dict[str, Any] | None = None
    ) -> None:
        self._tokenizer, self._args = tokenizer, args
        self._separately = self._tokenizes_separately(saved)
        self._limit = args.max_example_tokens or (saved["max_example_tokens"] if saved else _NO_LIMIT)
        self._skips_reasoning = args.use_chat_template and (saved is None or saved.get("skips_reasoning", False))
        self._leads = [""] if self._separately else LEADS
        head, tail = args.input_template.split("{input}")
        if args.use_chat_template:
            start, shown, between, middle = _chat_pieces(tokenizer, model, self._skips_reasoning)
            start, space = self._split_last_space(start)
            self.start = encode_chat(tokenizer, start)
        else:
            space, middle, between = "", args.output_separator, args.example_separator
            shown = middle
            self.start = [token for token in tokenizer("a")["input_ids"][:1] if token == tokenizer.bos_token_id]
        self._first = self._split_last_space(space + head)
        before, self._input_space = self._split_last_space(between + head)
        after, self._output_space = self._split_last_space(tail + middle)
        self._before, self._after = self._encode_separator(before), self._encode_separator(after)
        self._after_shown = self._encode(self._split_last_space(tail + shown)[0])
        self.stop_ids, self.stop_text, self.ending = self._end_of_answer(between.strip(" "))

    def demonstrations(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return [self._example(name, row, [str(row.output)]) for row in rows]

    def queries(self, name: str, rows: Sequence[Row]) -> list[Example]:
        return [self._example(name, row, row.options) for row in rows]

    def shown(self, query: Tokens) -> Tokens:
        """A question or an opening as a demonstration. Many templates write closed reasoning in the last turn alone."""
        return query[: len(query) - len(self._after)] + self._after_shown

    def output(self, text: str) -> Tokens:
        return self._encode(self._output_space + text)

    def reader(self, eos_token_id: Any) -> ReplyReader:
        """A reader for a generated reply. `eos_token_id` is that of the model's generation config."""
        reader = ReplyReader(self._tokenizer, stops={*end_tokens(self._tokenizer, eos_token_id), *self.stop_ids})
        if not self._args.use_chat_template:  # plain text has no reasoning
            reader.start = 0
        return reader

    def answer(self, reader: ReplyReader) -> tuple[str | None, bool]:
        """The answer so far, or None if it has not begun, and whether it has come to `stop_text`."""
        if (reply := reader.reply(self._args.max_answer_tokens)).answer is None:
            return None, False
        stop_token = reader.tokens[-1] if reader.ended else None
        tokens = [token for token in reply.tokens if token != stop_token]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
        answer, stop, _ = text.partition(self.stop_text) if self.stop_text else (text, "", "")
        return answer.strip(), bool(stop)

    def doubles_spaces(self) -> bool:
        """Whether pieces, tokenised separately, get spaces that the text does not have."""
        decode = self._tokenizer.decode
        return self._separately and decode(self._tokenize("a") + self._tokenize("a")) != decode(self._tokenize("aa"))

    def pieces(self) -> tuple[Any, ...]:
        """Formats with equal pieces give equal tokens."""
        return self._separately, self._limit, self.start, self._before, self._after, self._after_shown

    def describe(self) -> dict[str, Any]:
        """What it takes to write a query without this class, and the settings that it came from."""
        settings = ("input_template", "output_separator", "example_separator", "use_chat_template")
        return {
            "before_input_ids": self._before,
            "after_input_ids": self._after,
            "input_prefix": self._input_space,
            "output_prefix": self._output_space,
            "leads": self._leads,
            "skips_reasoning": self._skips_reasoning,
            "stop_ids": self.stop_ids,
            "stop_text": self.stop_text,
            "max_example_tokens": self._limit,
            **{name: getattr(self._args, name) for name in settings},
        }

    def _example(self, name: str, row: Row, texts: Sequence[str]) -> Example:
        """Tokenise a row with these answers. All see the same input, so the longest decides the cut."""
        limit, tokens = self._limit, self._encode(self._input_space + row.input)
        if not all([tokens, *(answers := list(map(self.output, texts)))]):
            raise UsageError(f"Row {row.number} of `{name}`: the tokenizer has no tokens for one of its texts.")
        if (room := limit - max(map(len, answers), default=0)) < 1:
            raise UsageError(
                f"Row {row.number} of `{name}`: an answer of {limit - room} tokens leaves no room for the input. "
                f"Raise `max_example_tokens`, which is {limit}."
            )
        head, space = self._first
        encode_first = self._encode if self._args.use_chat_template else self._tokenize  # plain text begins here
        opening = encode_first(head) + (self._encode if head else encode_first)(space + row.input)[:room] + self._after
        return Example(row.number, self._before + tokens[:room] + self._after, opening, answers, len(tokens) > room)

    def _end_of_answer(self, separator: str) -> tuple[Tokens, str, Tokens]:
        """The ids and the text at which a generated answer stops, and the tokens that teach it to.

        It ends where the next example would begin: at the separator's special token, or else at its text.
        """
        tokens = self._encode(separator)
        if tokens and getattr(self._tokenizer.added_tokens_decoder.get(tokens[0]), "special", False):
            return tokens[:1], "", tokens[:1]
        beginnings = (self._before[:count] for count in range(len(self._before) + 1))
        return [], separator, next((each for each in beginnings if separator in self._tokenizer.decode(each)), tokens)

    def _tokenizes_separately(self, saved: dict[str, Any] | None) -> bool:
        args = self._args
        if args.tokenize_separately is not None:
            return args.tokenize_separately
        if saved is not None:
            return saved["leads"] == [""]
        form = args.input_template, args.output_separator, args.example_separator, args.use_chat_template
        return form == _PUBLISHED and self._spaces_stand_alone()

    def _spaces_stand_alone(self) -> bool:
        """Whether no token joins a space to a word. Then pieces between spaces have the tokens of running text."""
        space = self._tokenize(" ")
        if len(space) != 1 or self._tokenize("a a") != self._tokenize("a") + space + self._tokenize("a"):
            return False
        (mark,) = self._tokenizer.convert_ids_to_tokens(space)
        return not any(mark in token and token != mark for token in self._tokenizer.get_vocab())

    def _split_last_space(self, text: str) -> tuple[str, str]:
        """The text without its last space, and that space, which in running text is part of the word after it."""
        return (text[:-1], " ") if text.endswith(" ") and not self._separately else (text, "")

    def _encode_separator(self, text: str) -> Tokens:
        if not (tokens := self._encode(text)) and text:
            raise UsageError(f"The tokenizer has no tokens for the separator {text!r}. Choose another.")
        return tokens

    def _encode(self, text: str) -> Tokens:
        """The tokens that a piece has in the middle of a text."""
        return encode_piece(self._tokenizer, text, self._leads)

    def _tokenize(self, text: str) -> Tokens:
        return encode(self._tokenizer, text, add_special_tokens=False)


def _chat_pieces(tokenizer: Any, model: Any, skips_reasoning: bool) -> tuple[str, str, str, str]:
    """What the template writes before the first request, an earlier reply, a later request, and the last answer."""
    if not tokenizer.chat_template:
        raise UsageError("`use_chat_template` is set, and the tokenizer has no chat template.")
    turns = [{"role": role, "content": "\ue000"} for role in ("user", "assistant", "user")]
    chat = generation_prompt(tokenizer, turns, reasoning=not skips_reasoning)
    if len(pieces := chat.split("\ue000")) != len(turns) + 1:
        raise UsageError("The chat template drops or repeats turns. Write the format with `input_template` instead.")
    start, middle, between, last = pieces
    if not skips_reasoning:
        return start, middle, between, middle
    last += close_reasoning(tokenizer, start + _QUESTION + last, model)
    return start, middle, between, middle if middle.startswith(last) else last
