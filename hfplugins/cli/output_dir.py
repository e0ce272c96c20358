"""A run's output folder: whether to start there, resume or leave it alone, and keeping other runs out of it."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..checkpoints import checkpoint
from ..checkpoints.integrity import checksum, first_broken, first_changed, flush, is_intact
from ..checkpoints.listing import list_checkpoints
from ..distributed import ranks
from ..errors import UsageError
from ..messages import explained
from . import record
from .input_files import Checksums, changed_files, weight_files
from .record import RECORD

_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "tokenizer*", "chat_template.jinja")
# What a run leaves beside its weights. A user may edit these, so they only have to be readable.
_RESULT_TEXTS = ("*config.json", "*.index.json", "tokenizer.json", "audit.json", "prompts.json", "scores.json")
_TORCH_WRITE_FAILED = re.compile(r"failed writing file|unexpected pos|iostream error")  # all that `torch.save` says
_LITTLE_ROOM = 2**24  # bytes


def check_writable(folder: Path) -> None:
    with explained(f"`output_dir` is {folder!s:.200}", OSError):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if nearest.is_file():
        raise UsageError(f"`output_dir` is {folder}, but a file is in the way of that folder.")
    if nearest != folder and not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"`output_dir` is {folder}, which cannot be made: {nearest} is not writable.")


class OutputDir:
    """The folder of one run. Every rank gets the same answers: the first reads, as the others may have other disks.

    Args:
        description: The run, from `Job.describe`.
        has_manifest: Whether its checkpoints hold state of ours.
        result: The file that it leaves, if it trains no model.
    """

    def __init__(self, folder: Path, description: dict[str, Any], *, has_manifest: bool, result: str | None) -> None:
        self._folder, self._description, self._has_manifest, self._result = folder, description, has_manifest, result
        check_writable(folder)
        path = folder / RECORD
        content = ranks.broadcast(path.read_bytes() if path.is_file() else None)
        self._previous = {} if content is None else record.parse(path, content, description)
        self._sealed = self._previous  # the newest record, whose salt the next one keeps
        self._files: Checksums = {}

    def is_finished(self) -> bool:
        """Whether this run has ended here. Raises if another has, or if its results are damaged."""
        if not self._previous.get("finished"):
            return False
        self._require_unchanged("a finished run")
        left = list(self._folder.glob(self._result)) if self._result else weight_files(self._folder)
        if not ranks.broadcast(bool(left)):
            raise UsageError(
                f"The run in {self._folder} finished, but its {self._result or 'model'} is no longer there. To train "
                f"again, choose another `output_dir`, or delete {RECORD} and what else is left of the run."
            )
        self._require_intact_results()
        ranks.report(f"The run in {self._folder} has already finished. To train again, choose another `output_dir`.")
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out, and name a full disk as the cause of what the libraries raise."""
        folder = self._folder
        try:
            with ExitStack() as held:
                if ranks.broadcast(ranks.rank() == 0 and _is_taken(folder, held)):
                    raise UsageError(
                        f"Another run is writing to {folder}. End it first, or choose another `output_dir`."
                    )
                yield
        except Exception as error:
            if not _is_disk_full(error, folder):
                raise
            raise UsageError(
                f"There is no space left on the disk while writing to {folder}. Free some, and the same command goes "
                "on from the newest complete checkpoint."
            ) from error

    def starting_point(self) -> Path | None:
        """The checkpoint to resume from, or None to begin. Raises if either would damage what is there."""
        settings = self._description["settings"]
        asked = settings["resume_from_checkpoint"]
        if not self._previous:
            self._require_vacant(resuming=bool(asked))
        found = self._has_checkpoints()
        if found and self._previous:
            self._require_unchanged("checkpoints of a run")
        elif self._previous and not self._previous["saving"]:  # a failed start claims no model put there
            self._require_vacant(resuming=True)
        newest = self._newest_complete() if found else None
        # A checkpoint that the recipe names is where the run begins, not where every later resume does.
        repeated = self._previous and self._previous["settings"].get("resume_from_checkpoint") == asked
        if isinstance(asked, str) and not (repeated and newest):
            return self._checked(Path(asked).expanduser())
        if found and settings.get("save_only_model"):
            raise UsageError(
                f"The run in {self._folder} cannot resume: `save_only_model` left the optimizer out of its "
                "checkpoints. Choose another `output_dir`, or delete that one."
            )
        if found and newest is None:
            if not self._previous:
                raise UsageError(f"No checkpoint in {self._folder} is complete. Choose another `output_dir`.")
            self._require_never_saved()
            ranks.report(f"No checkpoint in {self._folder} is complete, so the run starts over.")
        return newest

    def begin(self, start: Path | None) -> None:
        """Record the run. Call it once the models are loaded, when the cache has those that come from the Hub."""
        self._files = self._description["files"].checksums(loaded=True)
        if start is not None and self._previous and self._has_checkpoints():
            self._refuse("checkpoints of a run", list(changed_files(self._previous["files"], self._files)))
        self._record(finished=False, saving=self._previous.get("saving", False))
        if start is not None:
            ranks.report(f"Resuming from {start}.")

    def finish(self, save: Callable[[], object], steps: int, kept: int) -> None:
        """Save the results, and record their checksums. `kept` is the one of `steps` whose weights these are."""
        self._record(finished=False, saving=True)
        save()
        ranks.barrier()
        results = {}
        if ranks.rank() == 0:
            flush(self._folder, self._folder.iterdir())
            results = {path.name: checksum(path) for path in weight_files(self._folder)}
        self._record(finished=True, saving=True, results=results, step=kept, steps_taken=steps)
        if self._result is None:
            later = f", not counting {steps - kept} later ones whose weights were not kept" if kept != steps else ""
            ranks.report(f"Finished after {kept} steps{later}. The model is in {self._folder}.")

    def _record(self, **status: Any) -> None:
        """In `status`, `saving` says that any model in the folder is this run's, whole or not."""
        if ranks.rank() == 0:
            self._sealed = record.sealed(self._description, self._files, self._sealed)
            head = {"format_version": record.FORMAT_VERSION, "results": None}
            checkpoint.write_json(self._folder / RECORD, head | status | self._sealed)

    def _require_intact_results(self) -> None:
        folder, is_first, expected = self._folder, ranks.rank() == 0, self._previous["results"]
        changed = first_changed(folder, expected or {} if is_first else {})
        texts = [path for pattern in _RESULT_TEXTS for path in folder.glob(pattern)]
        unchecked = texts + (weight_files(folder) if expected is None else [])
        if reason := ranks.broadcast(changed or first_broken(folder, unchecked) if is_first else None):
            newest = self._newest_complete()
            again = f"`--resume_from_checkpoint {newest}` and " if newest else ""
            raise UsageError(
                f"The run in {folder} finished, but {reason}. Restore that file, or run again with {again}another "
                "`output_dir`."
            )

    def _has_checkpoints(self) -> bool:
        return ranks.broadcast(bool(list_checkpoints(self._folder)))

    def _require_vacant(self, resuming: bool) -> None:
        """Asking to resume lets a run that TRL began be taken over, with its checkpoints and model card."""
        patterns: tuple[str, ...] = _MODEL_FILES if resuming else (*_MODEL_FILES, "checkpoint-*", "README.md")
        patterns += (self._result,) if self._result else ()
        if clashes := ranks.broadcast([path.name for pattern in patterns for path in self._folder.glob(pattern)]):
            raise UsageError(
                f"{self._folder} holds {clashes[0]}, which no recipe wrote and training could overwrite. "
                "Choose another `output_dir`."
            )

    def _require_unchanged(self, what: str) -> None:
        files = self._description["files"].checksums(loaded=False)
        self._refuse(what, list(record.changes(self._previous, self._description, files)))

    def _refuse(self, what: str, changes: list[str]) -> None:
        if lines := "".join(f"  {line}\n" for line in changes):
            raise UsageError(
                f"{self._folder} holds {what} with other settings or files:\n{lines}Restore them, or choose another "
                "`output_dir`. If the change does no harm, as with a new API key, also pass "
                f"`--resume_from_checkpoint {self._folder / 'checkpoint-N'}` to go on from there."
            )

    def _newest_complete(self) -> Path | None:
        return checkpoint.newest_complete(self._folder, checkpoint.defect if self._has_manifest else _defect)

    def _require_never_saved(self) -> None:
        """Starting over would rotate away a damaged checkpoint, whose weights may be good and the only copy."""
        was_saved = checkpoint.was_completed if self._has_manifest else _was_saved
        if saved := ranks.broadcast(list(filter(was_saved, list_checkpoints(self._folder)))):
            raise UsageError(
                f"{saved[0]} has been damaged since it was saved, and no other checkpoint is complete. Restore it, or "
                "move the checkpoints away to start over."
            )

    def _checked(self, asked: Path) -> Path:
        if self._has_manifest:
            checkpoint.require_complete(asked)
        elif reason := ranks.first(_defect(asked)):
            raise UsageError(f"`resume_from_checkpoint` is {asked}, which is not a complete checkpoint: {reason}.")
        return asked


def _is_taken(folder: Path, held: ExitStack) -> bool:
    """The lock is on the folder itself, so it leaves no file, and it goes when its process does."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        return False
    import fcntl

    held.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        return isinstance(error, BlockingIOError)
    held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a data loader's workers share the descriptor
    return False


def _is_disk_full(error: BaseException, folder: Path) -> bool:
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):  # safetensors has only the text
        return True
    return bool(_TORCH_WRITE_FAILED.search(str(error))) and shutil.disk_usage(folder).free < _LITTLE_ROOM


def _was_saved(folder: Path) -> bool:
    return (
        checkpoint.was_completed(folder) if checkpoint.was_begun(folder) else is_intact(folder / "trainer_state.json")
    )


def _defect(folder: Path) -> str | None:
    """Why a run without plugins cannot resume from it. Every rank must call."""
    if any(ranks.gather(checkpoint.was_begun(folder))):
        return checkpoint.defect(folder)
    # A stock trainer saved it, which writes its state last, and on a resume skips an optimizer that is missing.
    if (folder / RECORD).exists() or list_checkpoints(folder):
        return "it is the folder of a whole run"
    if broken := checkpoint.unreadable(folder):
        return broken
    needed = ["optimizer*", "scheduler.pt", "*model[-._]*"]
    if any(folder.glob("global_step*")):  # DeepSpeed's, which fails by itself without a share of the optimizer
        needed = ["*/*model_states.pt"]
    needed.append(f"rng_state_{ranks.rank()}.pth" if ranks.world_size() > 1 else "rng_state*.pth")
    return next((f"it has no {pattern}" for pattern in needed if not any(folder.glob(pattern))), None)
