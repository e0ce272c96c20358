"""Digests of the training data, the chat template and any base model, by which a resume notices a change."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from peft import PeftModel
from transformers import Trainer
from xxhash import xxh3_64, xxh3_64_hexdigest

from ..checkpoints.checkpoint import read_intact
from ..checkpoints.digests import column_digests
from ..checkpoints.integrity import shared_checksums
from ..compat import stream_source
from ..distributed import ranks
from ..distributed.parameters import local_weight
from ..errors import UsageError
from ..lm.chat_template import text_tokenizer
from .trainers import framework_of

_TEMPLATE, _BASE = "the chat template", "the model under the adapter"
_SAMPLED_VALUES = 4096  # of each frozen weight
# Other columns, and these fields of a message, may hold a path or a time that differs in an unchanged run.
_TEXTS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected", "text", "input", "output")
_LABELS = ("label", "labels", "label_ids", "completion_mask", "assistant_masks")
_TOKENS = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")
_PLACES = ("path", "url", "image", "image_url", "video", "audio")


def describe_inputs(trainer: Trainer) -> dict[str, Any]:
    """This rank's digests, by the names that an error gives them."""
    framework, tokenizer = framework_of(trainer), trainer.processing_class
    source = getattr(tokenizer, "chat_template", None)
    with suppress(UsageError):  # datasets with several templates are a mistake only for a plugin that needs one
        if tokenizer is not None and (own := framework.chat_template(text_tokenizer(tokenizer))):
            source = own.source
    template = json.dumps(source, sort_keys=True)
    inputs: dict[str, Any] = {_TEMPLATE: xxh3_64_hexdigest(template.replace("\\r\\n", "\\n").encode())}
    model, rows = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False), framework.stored_rows()
    if isinstance(model, PeftModel):  # otherwise the checkpoint has all the weights
        inputs[_BASE] = _frozen_digest(model)
    is_dated = "strftime_now" in template  # today's date is in all that it rendered, and may change how rows are packed
    if hasattr(rows, "__len__") and not is_dated:
        inputs["the number of training rows"] = len(rows)
    if isinstance(rows, IterableDataset):
        return inputs | {"the streamed training data": _stream_digest(rows)}
    digests = _row_digests(rows, trainer._signature_columns or (), is_dated)
    return inputs | {f"the training data's `{name}`": value for name, value in digests.items()}


def require_same_inputs(trainer: Trainer, inputs: dict[str, Any], checkpoint: Path) -> None:
    """Raise on every rank if any had other `inputs`. A name on one side only came or went with a library's version."""
    saved = read_intact(checkpoint).get("inputs", [])
    before = saved[ranks.rank()] if len(saved) == ranks.world_size() else {}
    changed = [name for name, value in inputs.items() if before.get(name, value) != value]
    if trainer.args.ignore_data_skip:  # the user has given up the place in the data
        changed = [name for name in changed if name in (_TEMPLATE, _BASE)]
    if names := ranks.first(changed):
        way_out = (
            "Restore it, or load the checkpoint as the model of a new run."
            if {_TEMPLATE, _BASE} & set(names)
            else "Restore the rows, and seed any shuffle or split. To go on with other rows, set `ignore_data_skip`."
        )
        raise UsageError(
            f"Cannot resume from {checkpoint}: {' and '.join(names)} changed since it was saved. {way_out}"
        )


def _row_digests(rows: Any, model_inputs: Sequence[str], is_dated: bool) -> dict[str, str]:
    """By column. A dataset of any other class is not read, since that may draw random numbers or move it on."""
    if isinstance(rows, Dataset) and len(rows):
        first = rows.with_format("arrow")[:1].to_pylist()[0]
    elif isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        first = rows[0]
    else:
        return {}
    columns = [name for name in first if name in (*_TEXTS, *_LABELS, *_TOKENS, *model_inputs)]
    if is_dated:
        columns = [name for name in _TEXTS if isinstance(first.get(name), list)]
    elif not set(columns) - set(_LABELS) or (isinstance(rows, Dataset) and rows.format["type"] == "custom"):
        columns = list(first)  # a transform or the collator makes the model's inputs, from any of them
    return column_digests(rows, columns, _PLACES) if isinstance(rows, Dataset) else _list_digests(rows, columns)


def _stream_digest(stream: IterableDataset) -> str:
    """Of the local files and the datasets that it reads. Every rank must call."""
    sources = list(_sources(stream._ex_iterable))
    files = [Path(each) for each in sources if isinstance(each, str | Path) and os.path.isfile(each)]
    checksums = shared_checksums(files)
    shards = [_row_digests(each, (), is_dated=False) for each in sources if isinstance(each, Dataset)]
    return xxh3_64_hexdigest(json.dumps([[checksums.get(path) for path in dict.fromkeys(files)], shards]).encode())


def _sources(iterable: Any) -> Iterator[Any]:
    """The arguments of the generators under a stream's maps, shuffles and mixtures."""
    for inner in getattr(iterable, "ex_iterables", None) or filter(None, [getattr(iterable, "ex_iterable", None)]):
        yield from _sources(inner)
    for value in getattr(iterable, "kwargs", {}).values():
        yield from map(stream_source, value if isinstance(value, list) else [value])


def _frozen_digest(model: PeftModel) -> str:
    """Of values spread over this rank's frozen weights. They are rounded, so that fp32 and bf16 are one model."""
    digest, adapters = xxh3_64(), set(model.peft_config)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and adapters.isdisjoint(name.split(".")):
            flat = local_weight(parameter).reshape(-1)
            if not flat.is_meta:
                sample = flat[:: max(1, len(flat) // _SAMPLED_VALUES)]
                digest.update(sample.to(torch.bfloat16).float().cpu().numpy().tobytes())
    return digest.hexdigest()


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
