"""The model, and a folder of MetaICL tasks."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from hfplugins import ContextTuningConfig
from hfplugins.context_tuning.formatting import Format
from hfplugins.data.task_rows import read_rows

from ..workload import load_gpt2

MODEL = "openai-community/gpt2"
METAICL: dict[str, Any] = {"tokenize_separately": True, "max_example_tokens": 256}  # how it tokenises and cuts

Rows = list[dict[str, Any]]


@cache
def load() -> tuple[Any, Any]:
    return load_gpt2(MODEL), AutoTokenizer.from_pretrained(MODEL)


def task_names(data: Path) -> list[str]:
    return sorted(path.name for path in data.iterdir() if path.is_dir())


def read(data: Path, task: str, split: int, part: str) -> Rows:
    lines = (data / task / f"{task}_16_{split}_{part}.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


def fitting(demonstrations: Rows, rows: Rows, args: ContextTuningConfig) -> Rows:
    """The first that leave room for the longest row."""
    model, tokenizer = load()
    examples = Format(tokenizer, args).queries("rows", read_rows("rows", demonstrations + rows, args, labelled=True))
    lengths = torch.tensor([len(each.question) + max(map(len, each.answers)) for each in examples])
    return demonstrations[: int((lengths.cumsum(0) + lengths.max() <= model.config.n_positions).sum())]
