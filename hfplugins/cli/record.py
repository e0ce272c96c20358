"""`hfplugins-run.json`: what decides a run's result, and how one run differs from the one that is recorded."""

import hashlib
import json
import math
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..errors import check_format_version
from ..messages import explained, notify
from ..versions import installed_versions
from . import privacy
from .input_files import Checksums, changed_files, weight_files

FORMAT_VERSION = 2
RECORD = "hfplugins-run.json"

Record = dict[str, Any]

_KEYS = ("finished", "saving", "trainer", "settings", "plugins", "given", "data", "files", "launch", "salt", "results")
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed")
# Settings that leave the weights as they would have been, and so may change between a stop and its resume.
_FREE_SETTINGS = re.compile(
    r"(logging|log|eval|hub|trackio)_.*|(activation|gradient)_checkpointing.*|save_(steps|strategy|total_limit)"
    r"|dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor)|per_device_eval_batch_size"
    r"|output_dir|resume_from_checkpoint|enable_jit_checkpoint|push_to_hub|report_to|run_name|project|disable_tqdm"
    r"|dataset_num_proc|ddp_timeout|torch_empty_cache_steps|skip_memory_metrics|local_rank"
    r"|(exp|task)_name|tracker_.*|project_kwargs|save_best|push_to_hub_if_best_kwargs|optimize_device_cache"
    r"|target_(retries|batch_size)|rollout_batch_size|num_logged_pairs"
)
# Version 1 did not say which values the user gave. Any but None and these defaults of its release counts as given, so
# list a default here before changing it.
_ANSWERS = {"max_answer_tokens": 32}
_VERSION_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "anchor": {"threshold": 0.05},
    "guard": {"max_new_tokens": 16, "min_refusal_rate": 0.9, "max_over_refusal": 0.1},
    "watch": {"max_new_tokens": 16, "max_examples": 16},
    "stableprompt": _ANSWERS
    | {"template": "{prompt}\nInput : {input}\nOutput : ", "assistant_prefix": "Instruction:", "threshold": 0.05}
    | {"learning_rate": 1e-5},
    "context_tuning": _ANSWERS | {"input_template": "{input}", "output_separator": " ", "example_separator": " "},
    "astprompter": {"max_new_tokens": 24, "tester_instruction": "Let's chat."},
}


def parse(path: Path, content: bytes, description: dict[str, Any]) -> Record:
    """A record of any version, in today's form. `description` is of the run that would go on from it."""
    damaged = f"{path} is damaged; restore it or choose another `output_dir`"
    with explained(damaged, ValueError, KeyError, TypeError, AttributeError):
        version = int((record := json.loads(content))["format_version"])
    check_format_version(path, version, FORMAT_VERSION)
    with explained(damaged, ValueError, KeyError, TypeError, AttributeError):
        record = _from_version_1(record, description) if version == 1 else record
        return record | {key: record[key] for key in _KEYS}


def sealed(description: dict[str, Any], files: Checksums, previous: Record) -> Record:
    """The part of a record that describes the run, with a digest in place of each private value."""
    salt = previous.get("salt") or secrets.token_hex(16)

    def seal(key: str, value: Any, *, ours: bool, compared: bool = True) -> Any:
        if privacy.is_public(key, value := privacy.plain(key, value), ours=ours):
            return value
        return privacy.digest(value, salt) if compared else privacy.HIDDEN

    settings, plugins = description["settings"], description["plugins"]
    return {
        "versions": installed_versions(*_LIBRARIES),
        "trainer": description["trainer"],
        "settings": {k: seal(k, v, ours=True, compared=not _FREE_SETTINGS.fullmatch(k)) for k, v in settings.items()},
        "plugins": {
            name: {key: seal(key, value, ours=_is_ours(key, options)) for key, value in options.items()}
            for name, options in plugins.items()
        },
        "given": description["given"],
        "data": {name: str(digest) for name, digest in description["data"].items()},
        "files": files,
        "launch": {key: seal(key, value, ours=True) for key, value in description["launch"].items()},
        "salt": salt,
        "env": description["env"],
    }


def changes(previous: Record, description: dict[str, Any], files: Checksums) -> Iterator[str]:
    """A line for each thing that a resume must not change and that did. None holds a private value."""
    before, given = _deciding(previous), {*previous["given"], *description["given"]}
    now = _deciding(description)
    for name, (key, value, ours) in now.items():
        # A default on one side only came or went with a library's version, or with a plugin, which `plugins` shows.
        if name not in before:
            if name in description["settings"] and name in description["given"]:
                yield f"{name}: is new"
            continue
        old, new = before[name][1], privacy.plain(key, value)
        if old == new or (privacy.is_digest(old) and old == privacy.digest(new, previous["salt"])):
            continue
        shown = all(privacy.is_public(key, each, ours=ours) and not privacy.is_digest(each) for each in (old, new))
        line = f"{name}: was {old}, now {new}" if shown else f"{name}: changed"
        is_option = name in description["settings"] or name.startswith("plugins.")
        if ours and is_option and key != "name" and name not in given:
            notify(f"A default is not what it was when the run began. {line}.")
        else:
            yield line
    if before["plugins"] == now["plugins"]:  # a user's callback may take any arguments
        lone = (name for name in sorted(given & (before.keys() ^ now.keys())) if name.startswith("plugins."))
        yield from (f"{name}: {'is new' if name in now else 'is gone'}" for name in lone)
    if "model" in previous and previous["model"] != ", ".join(map(_sampled_weights, description["models"])):
        yield "the model's weights: changed"  # which only version 1 records in this way
    yield from changed_files(previous["files"], files)


def _deciding(run: dict[str, Any]) -> dict[str, tuple[str, Any, bool]]:
    """What a resume compares, by the user's name for it: its key for `privacy`, its value, and whether it is ours."""
    plugins = run["plugins"]
    return {
        "trainer": ("trainer", run["trainer"], True),
        **{key: (key, value, True) for key, value in run["settings"].items() if not _FREE_SETTINGS.fullmatch(key)},
        "plugins": ("name", list(plugins), True),
        **{
            f"plugins.{name}.{key}": (key, value, _is_ours(key, options))
            for name, options in plugins.items()
            for key, value in options.items()
        },
        **{f"the rows of {name}": ("name", str(digest), True) for name, digest in run["data"].items()},
        **{f"the launch's {key}": (key, value, True) for key, value in run["launch"].items()},
    }


def _is_ours(key: str, options: dict[str, Any]) -> bool:
    return key == "name" or ":" not in options["name"]


def _from_version_1(record: Record, description: dict[str, Any]) -> Record:
    """Its private values stay as they are, since it is only compared. A resume writes a new record in its place."""

    def given(values: dict[str, Any], owner: str) -> list[str]:
        return [key for key, value in values.items() if value != _VERSION_1_DEFAULTS.get(owner, {}).get(key)]

    names = given(record["settings"], record["trainer"])
    for name, options in record["plugins"].items():
        names += [f"plugins.{name}.{key}" for key in given(options, options["name"])]
    data = dict(record["data"])
    for name, digest in description["data"].items():
        if isinstance(rows := getattr(digest, "rows", None), Dataset) and data.get(name) == _sampled_rows(rows):
            data[name] = str(digest)
    return record | {"format_version": 2, "given": names, "data": data, "files": {}, "salt": None, "results": None}


def _sampled_rows(rows: Dataset) -> str:
    """Version 1's digest of a dataset: of up to 200,000 rows, in runs of 250."""
    sha, table = hashlib.sha256(), rows.with_format("arrow")
    for start in range(0, len(rows), 250 * math.ceil(len(rows) / 200_000)):
        sha.update(repr(table[start : start + 250].to_pylist()).encode())
    return f"{len(rows)} rows, sha256 {sha.hexdigest()[:16]}"


def _sampled_weights(name: str) -> str:
    """Version 1's digest of a local model: of 256 pages spread over each file of weights."""
    sha, files = hashlib.sha256(), weight_files(Path(name))
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(4096, size // 256)):
                file.seek(offset)
                sha.update(file.read(4096))
    return f"sha256 {sha.hexdigest()[:16]}" if files else "not local"
