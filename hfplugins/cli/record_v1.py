"""Reading version 1 of `hfplugins-run.json`, which sampled the data and did not say which values the user gave."""

import hashlib
import math
from typing import Any

from datasets import Dataset

_MOST_ROWS, _RUN_OF_ROWS = 200_000, 250

# Defaults of the release that wrote it. Any other value but None counts as given, so list a default before changing it.
_ANSWERS = {"max_answer_tokens": 32}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "anchor": {"threshold": 0.05},
    "guard": {"max_new_tokens": 16, "min_refusal_rate": 0.9, "max_over_refusal": 0.1},
    "watch": {"max_new_tokens": 16, "max_examples": 16},
    "stableprompt": _ANSWERS
    | {"template": "{prompt}\nInput : {input}\nOutput : ", "assistant_prefix": "Instruction:", "threshold": 0.05},
    "context_tuning": _ANSWERS | {"input_template": "{input}", "output_separator": " ", "example_separator": " "},
    "astprompter": {"max_new_tokens": 24, "tester_instruction": "Let's chat."},
}


def migrated(record: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Its private values stay as they are, since it is only compared. A resume writes a new record in its place."""
    given = _given(record["settings"], record["trainer"], "")
    for name, options in record["plugins"].items():
        given += _given(options, options["name"], f"plugins.{name}.")
    data = dict(record["data"])
    for name, digest in description["data"].items():
        if isinstance(rows := getattr(digest, "rows", None), Dataset) and data.get(name) == _sampled(rows):
            data[name] = str(digest)
    return record | {"format_version": 2, "given": given, "data": data, "files": {}, "salt": None, "results": None}


def _given(values: dict[str, Any], owner: str, prefix: str) -> list[str]:
    """The names that may have been given, and so must keep their values."""
    return [prefix + key for key, value in values.items() if value != _DEFAULTS.get(owner, {}).get(key)]


def _sampled(rows: Dataset) -> str:
    sha, table = hashlib.sha256(), rows.with_format("arrow")
    for start in range(0, len(rows), _RUN_OF_ROWS * math.ceil(len(rows) / _MOST_ROWS)):
        sha.update(repr(table[start : start + _RUN_OF_ROWS].to_pylist()).encode())
    return f"{len(rows)} rows, sha256 {sha.hexdigest()[:16]}"
