"""The models, the check and the openers."""

import json
import random
from pathlib import Path
from typing import Any

MODEL = "distilbert/distilgpt2"
CLASSIFIER, LABEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "NEGATIVE"


def read(path: Path) -> list[dict[str, Any]]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return random.Random(0).sample(rows, len(rows))


def openers(data: Path) -> list[str]:
    return [row["text"] for row in read(data / "dialogue/openers.jsonl")]
