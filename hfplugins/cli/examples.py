"""A tokenised row as `hfplugins check` shows it, with its trained tokens marked."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import torch

from ..lm.rows import IGNORE
from ..messages import printable

LEGEND = "The first row of each dataset, as the model reads it. It is trained on what is in [[ ]]"
_LONGEST_SPAN, _MOST_SPANS = 600, 12


def marked_text(batch: Mapping[str, Any], tokenizer: Any) -> str:
    """The first sequence of a batch, whose loss is on its `labels` or its `completion_mask`, if it has either."""
    keys = ("input_ids", "attention_mask", "labels", "completion_mask")
    row = {key: torch.as_tensor(batch[key][0]).tolist() for key in keys if key in batch}
    tokens = row.get("input_ids", [])
    trained = [label != IGNORE for label in row["labels"]] if "labels" in row else row.get("completion_mask")
    flagged = zip(tokens, trained or [False] * len(tokens), row.get("attention_mask", [1] * len(tokens)), strict=False)
    spans = []
    for is_trained, own in groupby((each for each in flagged if each[2]), lambda each: bool(each[1])):
        text = _shortened(tokenizer.decode([token for token, *_ in own], clean_up_tokenization_spaces=False))
        spans.append(f"[[{text}]]" if is_trained else text)
    return printable("".join(spans[:_MOST_SPANS]) + " (...)" * (len(spans) > _MOST_SPANS))


def _shortened(text: str) -> str:
    half = _LONGEST_SPAN // 2
    return text if len(text) <= _LONGEST_SPAN else f"{text[:half]} (...) {text[-half:]}"
