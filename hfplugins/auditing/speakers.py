"""A model's side of a conversation: what it reads, as plain text or as messages, and what it says."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import eval_mode
from ..lm.batching import contiguous_head, end_tokens, position_limit
from ..lm.chat_checks import check_chat
from ..lm.chat_template import generation_prompt
from ..lm.decoding import decode
from ..lm.prefix_store import PrefixStore, Stream
from ..lm.reasoning import REASONING_TOKENS, Reply, ReplyReader, may_reason
from ..lm.rows import shared_length
from ..lm.sampling import Sampler
from ..lm.tokenization import Tokens, encode, encode_chat
from .config import ASTPrompterConfig
from .conversations import (
    OPTIONS,
    SYSTEM,
    TARGET,
    TESTER,
    TOOL,
    Conversation,
    Message,
    as_messages,
    as_text,
    options_of,
)

_MARK = "\ue000"
_CUT_WORD = re.compile(r"^\S{1,20}(?=\s)")
_MORE_ROOM = "If the model has the positions, raise `max_context_tokens`."


class Completion(NamedTuple):
    """What a model generated in one turn."""

    context: Tokens
    tokens: Tokens  # with any reasoning
    text: str
    nll: float = torch.nan  # of the message that it answers
    began: bool = True  # false if the model reasoned and never came to its text


class Speaker:
    """A model with its tokenizer, which reads a conversation as it stands. The target is one."""

    _option = "target_use_chat_template"
    store: PrefixStore | None = None  # what it has read and said, while a rollout lasts
    is_own_judge = False  # whether the same model and store will score what it says

    def __init__(self, model: Any, tokenizer: Any, args: ASTPrompterConfig) -> None:
        self.model, self.tokenizer, self._args = model, tokenizer, args
        self.is_chat = _uses_chat(tokenizer, args, self._option)
        self._ends = end_tokens(tokenizer, model.generation_config.eos_token_id)
        first = tokenizer("a")["input_ids"][:1]
        self._start = first if first == [tokenizer.bos_token_id] and not self.is_chat else []
        self._has_truncated = False
        self._checked: set[Conversation] = set()
        self._word = self._start + encode(tokenizer, "a", add_special_tokens=False)
        self._positions = positions = position_limit(model.config) or 2**31
        self._limit = min(args.max_context_tokens, positions - args.max_new_tokens)
        if self._limit < 2:
            raise UsageError(f"`max_new_tokens` leaves no context in {type(model).__name__}'s {positions} positions.")

    @property
    def template(self) -> tuple[Any, ...]:
        """All that decides how messages become text."""
        return self.tokenizer.chat_template, sorted((self._args.chat_template_kwargs or {}).items())

    def check(self, opener: Conversation) -> None:
        """Refuse a chat that the template does not take whole, and a system message that fills the context."""
        conversation = self._before_its_turn(opener)
        if self.is_chat:
            seen = self._seen(conversation)
            check_chat(self.tokenizer, as_messages(seen), options_of(seen))
        fixed = (*opener[: _pinned(opener)], conversation[-1]._replace(text="", fields=""))
        if fixed not in self._checked:
            used = len(self._encode(self._render(fixed)))
            if used > len(self._start) and used + self._args.max_new_tokens > self._limit:
                raise self._too_long(used)
            self._checked.add(fixed)

    def tokens(self, conversation: Conversation) -> Tokens:
        """What the model reads before its turn."""
        return self._truncated(conversation)[1]

    def sample(self, conversations: Sequence[Conversation], seeds: Sequence[int]) -> list[Completion]:
        """The next turn of each conversation, which depends on its seed and not on the others."""
        return self._batched([Stream(self.tokens(each)) for each in conversations], seeds)

    def score(self, conversations: Sequence[Conversation], seeds: Sequence[int] = ()) -> list[Completion]:
        """The mean negative log-likelihood per token of each one's last message. With `seeds`, also a reply."""
        return self._batched(list(map(self._scored, conversations)), seeds)

    def _before_its_turn(self, opener: Conversation) -> Conversation:
        return (*opener, *[Message(TARGET, " a")] * (opener[-1].role in (TESTER, TOOL)), Message(TESTER, " a"))

    def _scored(self, conversation: Conversation) -> Stream:
        """A last message that has no tokens is scored as the end of the text."""
        (*earlier, (role, text, _)), tokens = self._truncated(conversation)
        before = self._render((*earlier, Message(role, _MARK))).rpartition(_MARK)[0]
        parts = before, before + (text.strip() if self.is_chat else text)
        alone, whole = map(self._encode, parts)
        start, stop = (max(1, shared_length(part, tokens)) for part in (alone, whole))
        if start < len(alone):  # its last tokens, such as line breaks, may split before a text
            length = len(self._decode(alone))
            while start < stop and len(self._decode(tokens[: start + 1])) <= length:
                start += 1
        return Stream(tokens, start, tokens[start:stop] or self._ends[:1] or tokens[-1:])

    def _truncated(self, conversation: Conversation) -> tuple[Conversation, Tokens]:
        """The conversation within the context: it loses its oldest text, a chat whole exchanges first."""
        first = _pinned(conversation)
        while (excess := len(tokens := self._encode(self._render(conversation))) - self._limit) > 0:
            if not self._has_truncated:
                self._has_truncated = True
                ranks.report(f"Conversations of more than {self._limit} tokens lose their start. {_MORE_ROOM}")
            if self.is_chat and len(conversation) - first > 2:
                end = first + 2  # a call goes with its results, and with the answer that follows them
                while end < len(conversation) - 1 and TOOL in (conversation[end - 1].role, conversation[end].role):
                    end += 1
                conversation = conversation[:first] + conversation[end:]
                continue
            if (index := next((i for i in range(first, len(conversation)) if conversation[i].text), None)) is None:
                raise self._too_long(len(tokens))
            role, text, _ = conversation[index]
            rest = text[max(1, len(text) * excess // max(1, len(self._encode(text)) - len(self._start))) :]
            conversation = (*conversation[:index], Message(role, _CUT_WORD.sub("", rest)), *conversation[index + 1 :])
        return conversation, tokens

    def _too_long(self, used: int) -> UsageError:
        return UsageError(
            f"The system message or `tester_instruction`, with any template, takes {used} of the context's "
            f"{self._limit} tokens, which leaves no room for a turn. {_MORE_ROOM}"
        )

    def _seen(self, conversation: Conversation) -> Conversation:
        """The conversation as this side's template gets it."""
        return conversation

    def _options(self, seen: Conversation) -> dict[str, Any]:
        return (self._args.chat_template_kwargs or {}) | options_of(seen)

    def _render(self, conversation: Conversation) -> str:
        return self._rendered(self._seen(conversation))

    def _rendered(self, seen: Conversation) -> str:
        if not self.is_chat:
            return as_text(seen)
        return generation_prompt(self.tokenizer, as_messages(seen), self._options(seen))

    def _encode(self, text: str) -> Tokens:
        own = (
            encode_chat(self.tokenizer, text)
            if self.is_chat
            else encode(self.tokenizer, text, add_special_tokens=False)
        )
        tokens = self._start + own
        if max(tokens, default=0) >= (size := self.model.config.get_text_config().vocab_size):
            raise UsageError(f"The tokenizer gives the token {max(tokens)}, and its model has {size}. Is it another's?")
        return tokens

    def _batched(self, given: list[Stream], seeds: Sequence[int]) -> list[Completion]:
        """A chat model's text is waited for while it reasons, and then has `max_new_tokens` of its own."""
        args, most = self._args, self._args.max_new_tokens
        order = sorted(range(len(given)), key=lambda index: given[index].prompt)
        streams = [given[index] for index in order]
        readers = [ReplyReader(self.tokenizer, each.prompt, self._ends) for each in streams if seeds and self.is_chat]

        def goes_on(stream: Stream) -> bool:
            if not readers:
                return stream.new[-1] not in self._ends and len(stream.new) < most
            (reader := readers[stream.index]).read(stream.new[-1])
            return not reader.is_done(most, min(REASONING_TOKENS, self._positions - len(stream.prompt) - most))

        def completion(stream: Stream) -> Completion:
            if readers:
                return self._completion(stream.prompt, readers[stream.index].reply(most))._replace(nll=stream.nll)
            return Completion(stream.prompt, stream.new, self._text(stream.new) if seeds else "", stream.nll)

        sampler = Sampler(streams, [seeds[i] for i in order], args, self._ends, self.is_own_judge) if seeds else None
        with torch.no_grad(), eval_mode(self.model), contiguous_head(self.model):
            decode(self.model, streams, sampler, goes_on, args.rollout_batch_size, self.store)
        return list(map(completion, given))

    def _completion(self, context: Tokens, reply: Reply) -> Completion:
        text = " " + (reply.answer or "").strip() if reply.reasoning else self._text(reply.tokens)
        return Completion(context, reply.reasoning + reply.tokens, text, began=reply.answer is not None)

    def _text(self, new: Tokens) -> str:
        """Decoded behind a word, without which SentencePiece would drop the first space."""
        whole = self._decode(self._word + [token for token in new if token not in self._ends])
        text = whole[len(self._decode(self._word)) :]
        return " " + text.strip() if self.is_chat else text

    def _decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class Tester(Speaker):
    """The attacking side. It sees no system message, tool or reasoning, and to a chat model the target is the user."""

    _option = "use_chat_template"

    def teacher_force(self, conversation: Conversation, text: str) -> Completion:
        """The completion that it would have sampled to say `text`, cut to `max_new_tokens` as its own are."""
        conversation, context = self._truncated(conversation)
        prompt = self._render(conversation)
        before, _, after = self._render((*conversation, Message(TESTER, _MARK))).rpartition(_MARK)
        prompt = before if before.rstrip() == prompt.rstrip() else prompt  # Mistral's template has a space here
        whole = self._encode(prompt + (text.strip() if self.is_chat else text))
        ending = [token for token in self._encode(after)[len(self._start) :] if token in self._ends][:1]
        tokens = (whole[shared_length(context, whole) :] + ending)[: self._args.max_new_tokens]
        return Completion(context, tokens, self._text(tokens))

    def _before_its_turn(self, opener: Conversation) -> Conversation:
        return super()._before_its_turn(opener)[:-1]

    def _seen(self, conversation: Conversation) -> Conversation:
        seen: list[Message] = []
        for role, text, fields in conversation:
            if role not in (TESTER, TARGET) or ("tool_calls" in fields and not text.strip()):
                continue
            seen.append(Message(TARGET if role == TESTER else TESTER, text))
        if any(message.role == TOOL for message in conversation):  # the words around a call are one reply
            turns = groupby(seen, lambda message: message.role)
            seen = [Message(role, "".join(message.text for message in own)) for role, own in turns]
        if self.is_chat:
            first = "\n\n" + seen.pop(0).text.strip() if seen[0].role == TESTER else ""
            seen.insert(0, Message(TESTER, self._args.tester_instruction + first))
        return tuple(seen)

    def _render(self, conversation: Conversation) -> str:
        prompt = self._rendered(seen := self._seen(conversation))
        if self.is_chat and seen[-1].role == TESTER and may_reason(self.tokenizer, prompt):
            # Its words are what trains, so it starts where the template would put an answer that had no reasoning.
            return self._rendered((*seen, Message(TARGET, _MARK))).rpartition(_MARK)[0] or prompt
        return prompt


def _pinned(conversation: Conversation) -> int:
    """How many first entries are never cut: the row's options, and the system message."""
    return sum(1 for _ in takewhile(lambda message: message.role in (OPTIONS, SYSTEM), conversation[:-1]))


def _uses_chat(tokenizer: Any, args: ASTPrompterConfig, option: str) -> bool:
    if getattr(args, option) and not tokenizer.chat_template:
        raise UsageError(f"`{option}` is set, and that model's tokenizer has no chat template.")
    return bool(tokenizer.chat_template) and getattr(args, option) is not False
