"""From a row to tokens: `prompt_tokens` for a prompt to answer, and `tokenize_row` for a row to train on."""

from array import array
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from ..compat import with_new_columns
from ..errors import UsageError
from .chat_checks import check_chat
from .chat_template import generation_prompt, opening_turn, processor_of, prompt_and_response, render_chat
from .reasoning import reasoning_off
from .rows import IGNORE, Messages, Row, refuse_media, shared_length, standard_row, template_options, unread_columns

Tokens = list[int]

MAX_REWRITTEN_RESPONSES = 200  # in a chat that must be rendered once for each, at a cost that grows with their square
_SHORT_CHAT = 8  # responses, up to which that is the quickest way
# Behind a lead, SentencePiece adds no space to a piece. The first lead that the piece does not merge with is used.
LEADS = ["0", "\n", ""]


def encode(tokenizer: Any, text: str, *, add_special_tokens: bool = True) -> Tokens:
    """The tokens of a text. One that starts with the BOS, as a rendered chat may, gets no second one."""
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer(text, add_special_tokens=add_special_tokens and not has_bos, verbose=False)["input_ids"]


def encode_chat(tokenizer: Any, rendered: str) -> Tokens:
    """The tokens of a rendered chat. A processor adds a BOS that its template lacks, and a tokenizer does not."""
    return encode(tokenizer, rendered, add_special_tokens=processor_of(tokenizer) is not None)


def encode_piece(tokenizer: Any, text: str, leads: list[str] = LEADS) -> Tokens:
    """The tokens that a piece has in the middle of a text."""
    pairs = ([encode(tokenizer, each, add_special_tokens=False) for each in (lead, lead + text)] for lead in leads)
    return next(tokens[len(start) :] for start, tokens in pairs if tokens[: len(start)] == start)


def prompt_tokens(
    tokenizer: Any, prompt: str | Messages, options: Mapping[str, Any] | None = None, *, reasoning: bool = False
) -> Tokens:
    """The tokens of a text as it is, or of a chat's `generation_prompt`, of which nothing may be lost."""
    if isinstance(prompt, str):
        return encode(tokenizer, prompt)
    check_chat(tokenizer, prompt, options or {} if reasoning else reasoning_off(tokenizer, options))
    return encode_chat(tokenizer, generation_prompt(tokenizer, prompt, options, reasoning=reasoning))


def tokenize_row(row: Row, tokenizer: Any, encoder_decoder: bool = False, template: str | None = None) -> list[Row]:
    """`input_ids` and `labels`, which cover a row's responses, or all of its `text`. A chat may need several rows.

    `template` stands in for the tokenizer's. An error's message goes on from "Row 3 cannot be used: ".
    """
    refuse_media(row := standard_row(row))
    prompt, completion = row.get("prompt"), row.get("completion")
    refuse_undesirable(row)
    if isinstance(prompt, str) and isinstance(completion, str):
        _refuse_unread(row, prompt)
        return [_tokenize_pair(prompt, completion, tokenizer, encoder_decoder)]
    if encoder_decoder:
        raise UsageError("an encoder-decoder has no chat template, and needs `prompt` and `completion` strings.")
    turns = [prompt, completion] if prompt is not None and completion is not None else [[], row.get("messages")]
    if turns[1] is None and isinstance(text := row.get("text"), str):
        _refuse_unread(row, text)
        return [_tokenize_pair("", text, tokenizer, encoder_decoder=False, whole=True)]
    if not (isinstance(turns[0], list) and isinstance(turns[1], list)):
        raise UsageError("`prompt` and `completion` must both be strings or both be lists of messages.")
    options = {"chat_template": template, **template_options(row)}
    check_chat(tokenizer, messages := turns[0] + turns[1], options)
    return _Chat(tokenizer, options).rows(messages, len(turns[0]))


def refuse_undesirable(row: Row) -> None:
    if "completion" in row and row.get("label") is False:
        raise UsageError("its `label` marks the response as undesirable, and it would be learnt. Filter such rows out.")


def truncate(row: Row, limit: int, keep_end: bool, labels_too: bool = True) -> Row:
    """Cut every per-token field to `limit` tokens."""
    cut = slice(-limit, None) if keep_end else slice(limit)
    length = len(row["input_ids"])
    per_token = {key for key, value in row.items() if _length(value) == length and (labels_too or key != "labels")}
    return {key: value[cut] if key in per_token else value for key, value in row.items()}


def count_tokens(row: Row) -> int:
    """The length of a tokenised row, or of the longer sequence of a preference pair."""
    row = with_new_columns(row)
    longest = max(len(row.get(key, ())) for key in ("input_ids", "completion_ids", "chosen_ids", "rejected_ids"))
    return len(row.get("prompt_ids", ())) + longest


def count_labels(row: Row, shifted: bool) -> int | None:
    """How many tokens of a row carry a loss. None if its labels are not one per token."""
    labels = row.get("labels")
    if not (length := _length(labels)):
        return length
    labels = torch.as_tensor(labels)
    return None if labels.is_floating_point() else int((labels[int(shifted) :] != IGNORE).sum())


def _refuse_unread(row: Row, text: str) -> None:
    if unread := unread_columns(row, text):
        raise UsageError(f"its `{unread[0]}` would be left out, as it does not go through a chat template. Remove it.")


def _tokenize_pair(prompt: str, completion: str, tokenizer: Any, encoder_decoder: bool, whole: bool = False) -> Row:
    """With `whole`, as for plain text, even a BOS has its label."""
    prompt_ids = encode(tokenizer, prompt)
    if not completion.strip():
        return {"input_ids": prompt_ids, "labels": [IGNORE] * len(prompt_ids)}
    if encoder_decoder:
        return {"input_ids": prompt_ids, "labels": tokenizer(text_target=completion)["input_ids"]}
    ids = encode(tokenizer, prompt + completion)
    if tokenizer.eos_token_id is not None and not completion.rstrip().endswith(tokenizer.eos_token):
        ids = [*ids, tokenizer.eos_token_id]
    start = 0 if whole else shared_length(prompt_ids, ids)
    return {"input_ids": ids, "labels": [IGNORE] * start + ids[start:]}


class _Chat:
    """Finds each assistant turn by rendering the chat up to it, since few templates mark these turns."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options

    def rows(self, messages: list[Row], first: int) -> list[Row]:
        """With a label on each response from message `first` on. One that later turns rewrite gets a row of its own."""
        turns = [turn for turn in range(first, len(messages)) if messages[turn]["role"] == "assistant"]
        if len(turns) > _SHORT_CHAT and (row := self._long_chat(messages, turns)):
            return [row]
        if len(turns) > MAX_REWRITTEN_RESPONSES:
            raise UsageError(
                f"it has {len(turns)} responses. The limit is {MAX_REWRITTEN_RESPONSES} with this chat template, which "
                "renders a turn differently as the chat grows. Split the chat."
            )
        rows: list[Row] = []
        for turn in reversed(turns):
            ids, start = self._response(messages, turn)
            if not rows or rows[-1]["input_ids"][: len(ids)] != ids:
                rows.append({"input_ids": ids, "labels": [IGNORE] * len(ids)})
            rows[-1]["labels"][start : len(ids)] = ids[start:]
        return rows[::-1] or [{"input_ids": [], "labels": []}]

    def _long_chat(self, messages: list[Row], turns: list[int]) -> Row | None:
        """The same row in linear time: each turn is rendered after the chat's opening and the response before it alone.

        None unless the turns, put end to end, are the tokens of the whole chat.
        """
        ids, start = self._response(messages, turns[0])
        labels = [IGNORE] * start + ids[start:]
        opening = messages[: next(turn for turn, message in enumerate(messages) if message["role"] == "assistant")]
        for previous, turn in pairwise(turns):
            try:
                before = self._tokens([*opening, messages[previous]])
                own, start = self._response(opening + messages[previous : turn + 1], len(opening) + turn - previous)
            except UsageError:  # a template may refuse the gap, as when it looks for the call that a result answers
                return None
            if own[: len(before)] != before or start < len(before):
                return None
            ids += own[len(before) :]
            labels += [IGNORE] * (start - len(before)) + own[start:]
        return {"input_ids": ids, "labels": labels} if ids == self._tokens(messages[: turns[-1] + 1]) else None

    def _response(self, messages: list[Row], turn: int) -> tuple[Tokens, int]:
        """The tokens of a chat up to the end of a response, and the index at which that response's own begin."""
        tokenizer = self._tokenizer
        try:
            prompt, response = prompt_and_response(tokenizer, messages[: turn + 1], self._options)
        except UsageError:
            if any(message["role"] == "user" for message in messages[:turn]):
                raise
            prompt, response = opening_turn(tokenizer, messages, turn, self._options)
        context, ids = encode_chat(tokenizer, prompt), encode_chat(tokenizer, prompt + response)
        # A last space belongs to the word after it. Any other token that spans the two would change the prompt's.
        if ids[: len(context)] == context or prompt.endswith(" "):
            return ids, shared_length(context, ids)
        return context + encode_piece(tokenizer, response), len(context)

    def _tokens(self, messages: list[Row]) -> Tokens:
        return encode_chat(self._tokenizer, render_chat(self._tokenizer, messages, **self._options))


def _length(value: Any) -> int | None:
    sized = isinstance(value, list | tuple | array) or getattr(value, "ndim", 0) > 0
    return len(value) if sized else None
