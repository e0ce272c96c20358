"""Token sequences in batches: their special tokens, their padding and their greedy continuations."""

from collections.abc import Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from ..distributed import ranks
from ..isolation import eval_mode

_TOKEN_IDS = ("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id")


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


class _NeutralConfig(GenerationConfig):
    """`generate` fills each unset field from the model's config, and None is the only neutral value of many."""

    def update(self, defaults_only: bool = False, allow_custom_entries: bool = False, **kwargs: Any) -> Any:
        if defaults_only and allow_custom_entries:  # the model's fields; the library's defaults come without the second
            return kwargs
        return super().update(defaults_only, allow_custom_entries, **kwargs)


def neutral_generation_config(model: Any, **settings: Any) -> GenerationConfig:
    """A config for `model.generate(generation_config=...)` that has `settings`, and of the model's only its token ids.

    Without `settings` the search is greedy. With `do_sample=True` it samples from the model's whole distribution.
    `settings` are fields of `GenerationConfig`, and win even as None: `eos_token_id=None` never stops. Pass the object
    itself, since `generate` would fill a rebuilt one, or one spelt out as keywords, from the model's config again.
    """
    ids = {name: getattr(model.generation_config, name, None) for name in _TOKEN_IDS}
    uncut = {"top_k": 0} if settings.get("do_sample") else {}  # the library's default is 50
    return _NeutralConfig(**ids | uncut | settings)


def greedy_texts(
    model: Any, tokenizer: Any, inputs: Mapping[str, Tensor], max_new_tokens: int, **options: Any
) -> list[str]:
    """The likeliest token at each step, for each row of a batch. `options` are `generate`'s own, as `synced_gpus`."""
    config = neutral_generation_config(model, max_new_tokens=max_new_tokens, pad_token_id=pad_token(tokenizer))
    tokens = model.generate(**inputs, generation_config=config, **options)
    given = 1 if model.config.is_encoder_decoder else inputs["input_ids"].size(1)  # a decoder is given its start token
    return tokenizer.batch_decode(tokens[:, given:], skip_special_tokens=True)


def greedy_answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], max_new_tokens: int, batch_size: int = 32
) -> list[str]:
    """A causal model's greedy continuation of each prompt."""
    answers: dict[int, str] = {}
    with contiguous_head(model), eval_mode(model):
        for indices in by_length(prompts, batch_size):
            batch = tokenizer([prompts[i] for i in indices], padding=True, padding_side="left", return_tensors="pt")
            texts = greedy_texts(model, tokenizer, batch.to(model.device), max_new_tokens)
            answers.update(zip(indices, texts, strict=True))
    return [answers[index].strip() for index in range(len(prompts))]
