"""Prompts after which the very next token is the answer's, as ranking classes and prefilling a reply need."""

from typing import Any

import torch

from ..isolation import eval_mode
from .reasoning import _BLOCKS, _CHANNELS, ReplyReader, open_reasoning
from .sequences import position_limit


def closing(tokenizer: Any, prompt: str, model: Any = None) -> str:
    """What to put after a rendered prompt so that no reasoning can come first. Empty if none would.

    A template does not tell whether its model opens reasoning by itself, so a causal `model` is asked, if given.
    """
    if prompt.rstrip().endswith((*_BLOCKS.values(), *_CHANNELS.values())):
        return ""
    if (opening := open_reasoning(prompt)) in _BLOCKS:
        return f"\n{_BLOCKS[opening]}\n\n" if prompt.endswith("<think>\n") else _BLOCKS[opening]
    template = str(tokenizer.chat_template)
    for opening, header in _CHANNELS.items():
        if opening in template or header in template:
            return header if header.startswith("<") else f" {header}"
    if model is not None and (opening := _opened_by(model, tokenizer, prompt)) in _BLOCKS:
        opening += "\n" * (opening == "<think>")
        return opening + closing(tokenizer, prompt + opening)
    return ""


@torch.no_grad()
def _opened_by(model: Any, tokenizer: Any, prompt: str) -> str:
    """The marker with which the model's greedy reply begins, if any."""
    tokens, reader = tokenizer(prompt, add_special_tokens=False, verbose=False)["input_ids"], ReplyReader(tokenizer)
    longest, opening = max(map(len, _BLOCKS)) + 2, ""
    count = min(longest, (position_limit(model.config) or len(tokens) + longest) - len(tokens))
    with eval_mode(model):
        while not opening and reader.start is None and len(reader.tokens) < count:
            logits = model(
                input_ids=torch.tensor([tokens + reader.tokens], device=model.device), use_cache=False
            ).logits
            reader.read(int(logits[0, -1].argmax()))
            opening = open_reasoning(tokenizer.decode(reader.tokens))
    return opening
