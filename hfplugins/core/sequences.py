"""Generating text in batches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from .isolation import eval_mode


def contiguous_head(model: Any) -> AbstractContextManager[object]:
    """The head gets a slice of the last positions. Given a strided input, a frozen layer copies its weight per row."""
    return model.get_output_embeddings().register_forward_pre_hook(lambda head, inputs: inputs[0].contiguous())


def greedy_answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], max_new_tokens: int, batch_size: int = 32
) -> list[str]:
    """A causal model's greedy continuation of each prompt. Prompts of like length are batched together."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    answers: dict[int, str] = {}
    with contiguous_head(model), eval_mode(model):
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            batch = tokenizer([prompts[i] for i in indices], padding=True, padding_side="left", return_tensors="pt")
            tokens = model.generate(
                **batch.to(model.device),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                use_cache=True,
                pad_token_id=tokenizer.pad_token_id,
            )
            texts = tokenizer.batch_decode(tokens[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
            answers.update(zip(indices, map(str.strip, texts), strict=True))
    return [answers[index] for index in range(len(prompts))]
