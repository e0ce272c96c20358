"""A run's output folder: the record of what ran there, and whether to start, resume or leave it alone."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any, Protocol

from .. import __version__
from ..core import checkpoint, ranks
from ..core.errors import UsageError
from ..core.integrity import is_whole
from .messages import explained
from .models import weight_files
from .recipe import Recipe

FORMAT_VERSION = 1
RECORD = "hfplugins-run.json"

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "datasets", "deepspeed")
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "tokenizer*", "chat_template.jinja")
_SECRET_KEY = re.compile(r"^token$|(hub|hf|auth|access|api)_token|secret|password|credential|(api|access)_?key", re.I)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+@|\?\S*")
# Settings that leave the weights as they would have been, and so may change between a stop and its resume.
_FREE_SETTINGS = re.compile(
    r"(logging|log|eval|hub|trackio)_.*|(activation|gradient)_checkpointing.*|save_(steps|strategy|total_limit)"
    r"|dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor)|per_device_eval_batch_size"
    r"|output_dir|resume_from_checkpoint|enable_jit_checkpoint|push_to_hub|report_to|run_name|project|disable_tqdm"
    r"|dataset_num_proc|ddp_timeout|torch_empty_cache_steps|skip_memory_metrics|local_rank"
    r"|(exp|task)_name|tracker_.*|project_kwargs|save_best|push_to_hub_if_best_kwargs|optimize_device_cache"
    r"|target_(retries|batch_size)|rollout_batch_size|num_logged_pairs"
)


class Run(Protocol):
    """A job, or one task of a job, with an output folder of its own."""

    recipe: Recipe
    output_dir: Path
    resume_from: bool | str | None
    saves_only_model: bool
    has_own_state: bool  # whether its checkpoints have a manifest of ours
    result: str | None  # the file of a run that leaves no model

    def describe(self) -> dict[str, Any]: ...

    def build(self) -> Any: ...


class Outputs:
    """Every rank gets the same answers: the first one reads the record, as the others may have other disks."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._result = run.result
        self._folder = run.output_dir
        self._description = _redact(run.describe())
        self._previous = self._read_record()

    def require_same_if_finished(self) -> None:
        if self._previous is not None and self._previous["finished"]:
            self._require_unchanged("a finished run")

    def is_finished(self) -> bool:
        if self._previous is None or not self._previous["finished"]:
            return False
        self.require_same_if_finished()
        left = list(self._folder.glob(self._result)) if self._result else weight_files(self._folder)
        if not ranks.gather(bool(left))[0]:
            raise UsageError(
                f"The run in {self._folder} finished, but its {self._result or 'model'} is no longer there. To train "
                f"again, choose another `output_dir`, or delete {RECORD} and what else is left of the run."
            )
        ranks.report(f"The run in {self._folder} has already finished. To train again, choose another `output_dir`.")
        return True

    def starting_point(self) -> Path | None:
        """The checkpoint to resume from, or None to begin. Raises if either would damage what is there."""
        asked = self._run.resume_from
        if self._previous is None:
            self._require_vacant(resuming=bool(asked))
        found = ranks.gather(bool(checkpoint.list_checkpoints(self._folder)))[0]
        if found and self._previous is not None:
            self._require_unchanged("checkpoints of a run")
        elif self._previous is not None and not self._previous["saving"]:  # a failed start claims no model put there
            self._require_vacant(resuming=True)
        newest = self._newest_complete() if found else None
        # A checkpoint that the recipe names is where the run begins, not where every later resume does.
        repeated = self._previous is not None and self._previous["settings"].get("resume_from_checkpoint") == asked
        if isinstance(asked, str) and not (repeated and newest):
            return self._checked(Path(asked).expanduser())
        if found and self._run.saves_only_model:
            raise UsageError(
                f"The run in {self._folder} cannot resume: `save_only_model` left the optimizer out of its "
                "checkpoints. Choose another `output_dir`, or delete that one."
            )
        if found and newest is None:
            if self._previous is None:
                raise UsageError(f"No checkpoint in {self._folder} is complete. Choose another `output_dir`.")
            self._require_never_saved()
            ranks.report(f"No checkpoint in {self._folder} is complete, so the run starts over.")
        return newest

    def begin(self, start: Path | None) -> None:
        self._record(finished=False)
        if start is not None:
            ranks.report(f"Resuming from {start}.")

    def finish(self, save_model: Callable[[], object], steps: int) -> None:
        self._record(finished=False, saving=True)
        save_model()
        ranks.barrier()
        self._record(finished=True)
        if self._result is None:
            ranks.report(f"Finished after {steps} steps. The model is in {self._folder}.")

    def _record(self, *, finished: bool, saving: bool = False) -> None:
        """`saving` says that any model in the folder is this run's, whole or not."""
        saving = saving or finished or bool(self._previous and self._previous["saving"])
        if ranks.index() == 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            head = {"format_version": FORMAT_VERSION, "finished": finished, "saving": saving, "versions": _versions()}
            env = {"env": sorted(self._run.recipe.env)}  # names only: the values may be keys
            checkpoint.write_json(self._folder / RECORD, head | self._description | env)

    def _read_record(self) -> dict[str, Any] | None:
        path = self._folder / RECORD
        if any(folder.is_file() for folder in (self._folder, *self._folder.parents)):
            raise UsageError(f"`output_dir` is {self._folder}, but a file is in the way of that folder.")
        content = ranks.gather(path.read_bytes() if path.is_file() else None)[0]
        if content is None:
            return None
        with explained(
            f"{path} is damaged; restore it or choose another `output_dir`", ValueError, KeyError, TypeError
        ):
            record = json.loads(content)
            if record["format_version"] <= FORMAT_VERSION:
                return {key: record[key] for key in ("finished", "saving", *self._description)}
        raise UsageError(f"{path} has format version {record['format_version']}. Upgrade hfplugins to read it.")

    def _require_vacant(self, resuming: bool) -> None:
        """Asking to resume lets a run that TRL began be taken over, with its checkpoints and model card."""
        patterns: tuple[str, ...] = _MODEL_FILES if resuming else (*_MODEL_FILES, "checkpoint-*", "README.md")
        patterns += (self._result,) if self._result else ()
        if clashes := ranks.gather([path.name for pattern in patterns for path in self._folder.glob(pattern)])[0]:
            raise UsageError(
                f"{self._folder} holds {clashes[0]}, which no recipe wrote and training could overwrite. "
                "Choose another `output_dir`."
            )

    def _require_unchanged(self, what: str) -> None:
        assert self._previous is not None
        before, now = _deciding(self._previous), _deciding(self._description)
        # A key on one side only came or went with a library's version, or with a plugin, which `plugins` shows.
        changes = [f"  {key}: was {before[key]}, now {v}" for key, v in now.items() if before.get(key, v) != v]
        if changes:
            lines = "\n".join(changes)
            raise UsageError(
                f"{self._folder} holds {what} with other settings:\n{lines}\n"
                "Restore them, or choose another `output_dir`."
            )

    def _newest_complete(self) -> Path | None:
        return checkpoint.newest_complete(self._folder, checkpoint.defect if self._run.has_own_state else _defect)

    def _require_never_saved(self) -> None:
        """Starting over would rotate away a damaged checkpoint, whose weights may be good and the only copy."""
        was_saved = checkpoint.was_completed if self._run.has_own_state else _was_saved
        if saved := ranks.gather(list(filter(was_saved, checkpoint.list_checkpoints(self._folder))))[0]:
            raise UsageError(
                f"{saved[0]} has been damaged since it was saved, and no other checkpoint is complete. Restore it, or "
                "move the checkpoints away to start over."
            )

    def _checked(self, asked: Path) -> Path:
        if self._run.has_own_state:
            checkpoint.require_complete(asked)
        elif reason := next(filter(None, ranks.gather(_defect(asked))), None):
            raise UsageError(f"`resume_from_checkpoint` is {asked}, which is not a complete checkpoint: {reason}.")
        return asked


def _was_saved(folder: Path) -> bool:
    return checkpoint.was_completed(folder) if checkpoint.was_begun(folder) else is_whole(folder / "trainer_state.json")


def _defect(folder: Path) -> str | None:
    """Why a run without plugins cannot resume from it. Every rank must call."""
    if any(ranks.gather(checkpoint.was_begun(folder))):
        return checkpoint.defect(folder)
    # A stock trainer saved it, which writes its state last, and on a resume skips an optimizer that is missing.
    if (folder / RECORD).exists() or checkpoint.list_checkpoints(folder):
        return "it is the folder of a whole run"
    if broken := checkpoint.unreadable(folder):
        return broken
    needed = ["optimizer*", "scheduler.pt", "*model[-._]*"]
    if any(folder.glob("global_step*")):  # DeepSpeed's, which fails by itself without a share of the optimizer
        needed = ["*/*model_states.pt"]
    needed.append(f"rng_state_{ranks.index()}.pth" if ranks.count() > 1 else "rng_state*.pth")
    return next((f"it has no {pattern}" for pattern in needed if not any(folder.glob(pattern))), None)


def _deciding(description: dict[str, Any]) -> dict[str, Any]:
    """What a resume must not change, by the names that the user knows."""
    plugins = description["plugins"]
    return {
        "trainer": description["trainer"],
        **{key: value for key, value in description["settings"].items() if not _FREE_SETTINGS.fullmatch(key)},
        "the model's weights": description["model"],
        "plugins": list(plugins),
        **{f"plugins.{name}.{key}": value for name, options in plugins.items() for key, value in options.items()},
        **{f"the rows of {name}": value for name, value in description["data"].items()},
        **description["launch"],
    }


def _redact(value: Any) -> Any:
    """`value` as JSON would give it back, without anything that looks like a credential."""
    if isinstance(value, dict):
        return {str(k): "<hidden>" if v and _SECRET_KEY.search(str(k)) else _redact(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return _SECRET_IN_URL.sub("", value) if "://" in value else value
    # Of any other default of a plugin only the type is kept, since its repr may hold an address.
    return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"


def _versions() -> dict[str, str]:
    versions = {"python": python_version(), "hfplugins": __version__}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
