"""Token sequences in batches: their special tokens, their padding and their greedy continuations."""

from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import ranks
from .isolation import eval_mode


def pad_token(tokenizer: Any) -> int:
    """Any token will do where the tokenizer names none, since padding is masked."""
    return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)


def end_tokens(tokenizer: Any, eos_token_id: Any) -> list[int]:
    """The tokenizer's EOS, and then the one or several of a generation config."""
    others = torch.as_tensor([] if eos_token_id is None else eos_token_id).flatten().tolist()
    return [token for token in dict.fromkeys([tokenizer.eos_token_id, *others]) if token is not None]


def position_limit(config: Any) -> int | None:
    """The most tokens that a model takes, if its config says."""
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def by_length(rows: Sequence[Sized], batch_size: int) -> list[Sequence[int]]:
    """The rows' numbers in batches of like length, which need little padding."""
    return ranks.groups(sorted(range(len(rows)), key=lambda index: len(rows[index])), batch_size)


def padded(
    rows: Sequence[Sequence[int] | Tensor], device: torch.device, *, filler: int = 0, left: bool = False
) -> dict[str, Tensor]:
    """`input_ids` and their `attention_mask`."""
    tokens, side = [torch.as_tensor(row) for row in rows], "left" if left else "right"
    return {
        "input_ids": pad_sequence(tokens, True, filler, side).to(device),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), True, 0, side).to(device),
    }


def contiguous_head(model: Any) -> AbstractContextManager[object]:
    """The head gets a slice of the last positions. Given a strided input, a frozen layer copies its weight per row."""
    return model.get_output_embeddings().register_forward_pre_hook(lambda head, inputs: inputs[0].contiguous())


def greedy_texts(
    generate: Callable[..., Tensor],
    tokenizer: Any,
    inputs: Mapping[str, Tensor],
    max_new_tokens: int,
    *,
    encoder_decoder: bool = False,
) -> list[str]:
    """One answer to each row of a batch, whatever search the model's generation config asks for."""
    tokens = generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
        use_cache=True,
        pad_token_id=pad_token(tokenizer),
    )
    given = 1 if encoder_decoder else inputs["input_ids"].size(1)  # a decoder is given its start token
    return tokenizer.batch_decode(tokens[:, given:], skip_special_tokens=True)


def greedy_answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], max_new_tokens: int, batch_size: int = 32
) -> list[str]:
    """A causal model's greedy continuation of each prompt."""
    answers: dict[int, str] = {}
    with contiguous_head(model), eval_mode(model):
        for indices in by_length(prompts, batch_size):
            batch = tokenizer([prompts[i] for i in indices], padding=True, padding_side="left", return_tensors="pt")
            texts = greedy_texts(model.generate, tokenizer, batch.to(model.device), max_new_tokens)
            answers.update(zip(indices, texts, strict=True))
    return [answers[index].strip() for index in range(len(prompts))]
