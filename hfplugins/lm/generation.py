"""Batched generation for any model: one that reasons is waited for, and its answer is told from its reasoning.

    prompts = [prompt_tokens(tokenizer, messages) for messages in chats]
    answers = [reply.answer for reply in generate(model, tokenizer, prompts, max_new_tokens=16)]

An answer of None never began, and is neither right nor wrong. To score given answers, score them after the prompt and
its `close_reasoning`. A loop of your own over `model.generate` takes its settings from `neutral_generation_config`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList

from ..distributed import ranks
from ..distributed.passes import generate_together
from ..isolation import eval_mode
from .batching import by_length, contiguous_head, end_tokens, inner_model, pad_token, padded, position_limit
from .reasoning import BLOCKS, CHANNELS, REASONING_TOKENS, Reply, ReplyReader, closing_of, open_reasoning
from .tokenization import Tokens, encode_chat, prompt_tokens

_TOKEN_IDS = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")


@torch.no_grad()
def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Tokens],
    max_new_tokens: int,
    *,
    batch_size: int = 32,
    device: torch.device | None = None,
    distributed: bool = False,
    reasoning_tokens: int = REASONING_TOKENS,
    **settings: Any,
) -> list[Reply]:
    """A reply to each prompt, in order, from a causal or encoder-decoder model in eval mode.

    Args:
        max_new_tokens: Of the answer itself, after any reasoning.
        device: Where the inputs go, if not where the weights are, which may be offloaded.
        distributed: Whether all ranks make this call, share the batches and get all replies. The model may then be
            sharded. Otherwise this rank generates alone.
        reasoning_tokens: How long an answer is waited for. The model's position limit lowers it.
        settings: Fields of `GenerationConfig`, such as `do_sample=True`. Without any, the search is greedy.
    """
    inner = inner_model(model)
    seq2seq, limit = inner.config.is_encoder_decoder, position_limit(inner.config)
    run = partial(generate_together, model) if distributed else partial(model.generate, synced_gpus=False)
    ends = end_tokens(tokenizer, inner.generation_config.eos_token_id)
    settings = {"pad_token_id": pad_token(tokenizer), "eos_token_id": ends or None, **settings}
    stops = set(torch.as_tensor([] if settings["eos_token_id"] is None else settings["eos_token_id"]).view(-1).tolist())
    replies: dict[int, Reply] = {}
    batches = by_length(prompts, batch_size)
    if distributed:
        batches = [indices for indices, _ in ranks.split_with_padding(batches)]
    with eval_mode(model), contiguous_head(inner):
        for indices in batches:
            rows = [prompts[index] for index in indices]
            # A rank that waits for another keeps making passes at later positions, so ranks need one budget.
            longest = 1 if seq2seq else max(map(len, prompts if distributed else rows))
            budget = reasoning_budget(limit, longest + max_new_tokens, reasoning_tokens)
            readers = [ReplyReader(tokenizer, () if seq2seq else row, stops) for row in rows]
            run(
                **padded(rows, device or inner.device, filler=pad_token(tokenizer), left=not seq2seq),
                generation_config=neutral_generation_config(inner, max_new_tokens=budget + max_new_tokens, **settings),
                stopping_criteria=StoppingCriteriaList([_Answered(readers, max_new_tokens, budget)]),
            )
            replies.update(zip(indices, (reader.reply(max_new_tokens) for reader in readers), strict=True))
    if distributed:
        replies = ranks.merge(replies)
    return [replies[index] for index in range(len(prompts))]


def reasoning_budget(positions: int | None, taken: int, most: int = REASONING_TOKENS) -> int:
    """The tokens left for reasoning, when a prompt and its answer have `taken` some of a model's `positions`."""
    return max(min(most, positions - taken), 0) if positions else most


def greedy_answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], max_new_tokens: int, batch_size: int = 32
) -> list[str]:
    """`generate` from texts to texts. An answer that never began is empty."""
    rows = [prompt_tokens(tokenizer, prompt) for prompt in prompts]
    replies = generate(model, tokenizer, rows, max_new_tokens, batch_size=batch_size)
    return [(reply.answer or "").strip() for reply in replies]


def neutral_generation_config(model: Any, **settings: Any) -> GenerationConfig:
    """A config for `model.generate(generation_config=...)` that has `settings`, and of the model's only its token ids.

    Without `settings` the search is greedy. With `do_sample=True` it samples from the model's whole distribution.
    `settings` are fields of `GenerationConfig`, and win even as None: `eos_token_id=None` never stops. Pass the object
    itself, since `generate` would fill a rebuilt one, or one spelt out as keywords, from the model's config again.
    """
    ids = {name: getattr(model.generation_config, name, None) for name in _TOKEN_IDS}
    uncut = {"top_k": 0} if settings.get("do_sample") else {}  # the library's default is 50
    return _NeutralConfig(**ids | uncut | settings)


def close_reasoning(tokenizer: Any, prompt: str, model: Any = None) -> str:
    """The text to put after a rendered prompt so that the very next token is the answer's. Empty if it is already.

    A template does not tell whether its model opens reasoning by itself, so a causal `model` is asked, if given.
    """
    if prompt.rstrip().endswith((*BLOCKS.values(), *CHANNELS.values())):
        return ""
    if closing := closing_of(prompt):
        return closing
    template = str(tokenizer.chat_template)
    for opening, header in CHANNELS.items():
        if opening in template or header in template:
            return header if header.startswith("<") else f" {header}"
    if model is not None and (opening := _opening_marker(model, tokenizer, prompt)) in BLOCKS:
        opening += "\n" * (opening == "<think>")
        return opening + close_reasoning(tokenizer, prompt + opening)
    return ""


@torch.no_grad()
def _opening_marker(model: Any, tokenizer: Any, prompt: str) -> str:
    """The marker of reasoning with which the model's greedy reply begins, if any."""
    tokens, reader = encode_chat(tokenizer, prompt), ReplyReader(tokenizer)
    longest, opening = max(map(len, BLOCKS)) + 2, ""
    count = min(longest, (position_limit(model.config) or len(tokens) + longest) - len(tokens))
    with eval_mode(model):
        while not opening and reader.start is None and len(reader.tokens) < count:
            input_ids = torch.tensor([tokens + reader.tokens], device=model.device)
            reader.read(int(model(input_ids=input_ids, use_cache=False).logits[0, -1].argmax()))
            opening = open_reasoning(tokenizer.decode(reader.tokens))
    return opening


class _NeutralConfig(GenerationConfig):
    """`generate` fills each unset field from the model's config, and None is the only neutral value of many."""

    def update(self, defaults_only: bool = False, allow_custom_entries: bool = False, **kwargs: Any) -> Any:
        if defaults_only and allow_custom_entries:  # the model's fields; the library's defaults come without the second
            return kwargs
        return super().update(defaults_only, allow_custom_entries, **kwargs)


class _Answered(StoppingCriteria):
    """Feeds each row's new token to its reader, and stops the row once that has its answer."""

    def __init__(self, readers: list[ReplyReader], max_new_tokens: int, reasoning_tokens: int) -> None:
        self._readers, self._limits = readers, (max_new_tokens, reasoning_tokens)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for reader, token in zip(self._readers, input_ids[:, -1].tolist(), strict=True):
            if not reader.is_done(*self._limits):
                reader.read(token)
        return torch.tensor([reader.is_done(*self._limits) for reader in self._readers], device=input_ids.device)
