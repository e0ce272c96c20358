"""A folder of MetaICL tasks."""

import json
from pathlib import Path
from typing import Any

MODEL = "openai-community/gpt2"

Rows = list[dict[str, Any]]


def read(data: Path, task: str, split: int, part: str) -> Rows:
    lines = (data / task / f"{task}_16_{split}_{part}.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))
