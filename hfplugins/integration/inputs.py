"""What a checkpoint keeps of the training data and the chat template, so that a resume notices a change."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import Trainer
from xxhash import xxh3_64, xxh3_64_hexdigest

from ..checkpoints.checkpoint import read_intact
from ..checkpoints.digests import column_digests
from ..distributed import ranks
from ..errors import UsageError

_TEMPLATE = "the chat template"
# Other columns, and these fields of a message, may hold a path or a time that differs in an unchanged run.
_TEXTS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected", "text", "input", "output")
_LABELS = ("label", "labels", "label_ids", "completion_mask", "assistant_masks")
_TOKENS = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
_PLACES = ("path", "url", "image", "image_url", "video", "audio")


def describe_inputs(trainer: Trainer) -> dict[str, Any]:
    """This rank's digests, by the names that an error gives them."""
    template = json.dumps(getattr(trainer.processing_class, "chat_template", None), sort_keys=True)
    rows, columns = trainer.train_dataset, [*_TEXTS, *_LABELS, *_TOKENS]
    inputs: dict[str, Any] = {_TEMPLATE: xxh3_64_hexdigest(template.replace("\\r\\n", "\\n").encode())}
    first: Any = {}
    if isinstance(rows, Dataset) and len(rows):
        first = rows.with_format("arrow")[:1].to_pylist()[0]
    elif isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        first = rows[0]
    if "strftime_now" in template:  # today's date is in all that it rendered, and may change how rows are packed
        columns = [name for name in _TEXTS if isinstance(first.get(name), list)]
    elif hasattr(rows, "__len__"):
        inputs["the number of training rows"] = len(rows)
    # A dataset of any other class is not read, since that may draw random numbers or move it on.
    present = [name for name in columns if name in first]
    digests = column_digests(rows, present, _PLACES) if isinstance(rows, Dataset) else _list_digests(rows, present)
    return inputs | {f"the training data's `{name}`": value for name, value in digests.items()}


def require_same_inputs(trainer: Trainer, inputs: dict[str, Any], checkpoint: Path) -> None:
    """Raise on every rank if any had other `inputs`. A name on one side only came or went with a library's version."""
    saved = read_intact(checkpoint).get("inputs", [])
    before = saved[ranks.index()] if len(saved) == ranks.count() else {}
    changed = [name for name, value in inputs.items() if before.get(name, value) != value]
    if trainer.args.ignore_data_skip:  # the user has given up the place in the data
        changed = [name for name in changed if name == _TEMPLATE]
    if names := next(filter(None, ranks.gather(changed)), None):
        way_out = (
            "Restore it, or load the checkpoint as the model of a new run."
            if _TEMPLATE in names
            else "Restore the rows, and seed any shuffle or split. To go on with other rows, set `ignore_data_skip`."
        )
        raise UsageError(
            f"Cannot resume from {checkpoint}: {' and '.join(names)} changed since it was saved. {way_out}"
        )


def _list_digests(rows: Any, columns: list[str]) -> dict[str, str]:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    hashes = {name: xxh3_64() for name in columns}
    for name, state in hashes.items():
        for row in rows:
            value = row.get(name)
            if name in _TEXTS and isinstance(value, list | dict):
                value = json.loads(json.dumps(value, default=plain, skipkeys=True), object_hook=_without_places)
            state.update(json.dumps(value, default=plain, skipkeys=True).encode())
    return {name: state.hexdigest() for name, state in hashes.items()}


def _without_places(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in sorted(fields) if name not in _PLACES}
