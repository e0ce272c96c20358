"""A run's output folder, and whether to start there, resume or leave it alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from ..checkpoints import checkpoint
from ..checkpoints.integrity import checksum, first_broken, first_changed, flush, is_whole
from ..distributed import ranks
from ..errors import UsageError
from ..evaluation.history import read_history
from . import record
from .models import weight_files
from .named_files import changed_files
from .recipe import Recipe
from .record import RECORD

_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*.bin", "tokenizer*", "chat_template.jinja")
# What a run leaves beside its weights. A user may edit these, so they only have to be readable.
_RESULT_TEXTS = ("*config.json", "*.index.json", "tokenizer.json", "audit.json", "prompts.json", "scores.json")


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
        self._description = run.describe()
        self._previous = self._sealed = self._read_record()
        self._files: dict[str, dict[str, str]] = {}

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
        self._require_whole_results()
        ranks.report(f"The run in {self._folder} has already finished. To train again, choose another `output_dir`.")
        return True

    def starting_point(self) -> Path | None:
        """The checkpoint to resume from, or None to begin. Raises if either would damage what is there."""
        asked = self._run.resume_from
        if self._previous is None:
            self._require_vacant(resuming=bool(asked))
        found = self._has_checkpoints()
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
        """Call it when the models are loaded, and so the cache has those that come from the Hub."""
        self._files = self._description["files"].checksums(loaded=True)
        if start is not None and self._previous is not None and self._has_checkpoints():
            self._refuse("checkpoints of a run", list(changed_files(self._previous["files"], self._files)))
        self._record(finished=False)
        if start is not None:
            ranks.report(f"Resuming from {start}.")

    def finish(self, save_model: Callable[[], object], steps: int, kept: int | None = None) -> None:
        """`kept` is the step whose weights are saved. By default, the files that the run has left say which."""
        self._files = self._files or self._description["files"].checksums(loaded=True)
        self._record(finished=False, saving=True)
        save_model()
        ranks.barrier()
        results, step = {}, steps if kept is None else kept
        if ranks.index() == 0:
            flush(self._folder, self._folder.iterdir())
            results = {path.name: checksum(path) for path in weight_files(self._folder)}
            step = read_history(str(self._folder)).kept if kept is None and steps else step
        self._record(finished=True, results=results, step=step, steps_taken=steps)
        if self._result is None:
            later = f", not counting {steps - step} later ones whose weights were not kept" if step != steps else ""
            ranks.report(f"Finished after {step} steps{later}. The model is in {self._folder}.")

    def _record(self, *, finished: bool, saving: bool = False, **outcome: Any) -> None:
        """`saving` says that any model in the folder is this run's, whole or not."""
        saving = saving or finished or bool(self._previous and self._previous["saving"])
        if ranks.index() == 0:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._sealed = record.sealed(self._description, self._files, self._sealed)
            head = {"format_version": record.FORMAT_VERSION, "finished": finished, "saving": saving, "results": None}
            env = {"env": sorted(self._run.recipe.env)}  # names only: the values may be keys
            checkpoint.write_json(self._folder / RECORD, head | outcome | self._sealed | env)

    def _require_whole_results(self) -> None:
        assert self._previous is not None
        folder, is_first, expected = self._folder, ranks.index() == 0, self._previous["results"]
        changed = first_changed(folder, expected or {} if is_first else {})
        texts = [path for pattern in _RESULT_TEXTS for path in folder.glob(pattern)]
        unchecked = texts + (weight_files(folder) if expected is None else [])
        if reason := ranks.gather(changed or first_broken(folder, unchecked) if is_first else None)[0]:
            newest = self._newest_complete()
            again = f"`--resume_from_checkpoint {newest}` and " if newest else ""
            raise UsageError(
                f"The run in {folder} finished, but {reason}. Restore that file, or run again with {again}another "
                "`output_dir`."
            )

    def _has_checkpoints(self) -> bool:
        return ranks.gather(bool(checkpoint.list_checkpoints(self._folder)))[0]

    def _read_record(self) -> dict[str, Any] | None:
        path = self._folder / RECORD
        if any(folder.is_file() for folder in (self._folder, *self._folder.parents)):
            raise UsageError(f"`output_dir` is {self._folder}, but a file is in the way of that folder.")
        content = ranks.gather(path.read_bytes() if path.is_file() else None)[0]
        return None if content is None else record.parse(path, content, self._description)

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
