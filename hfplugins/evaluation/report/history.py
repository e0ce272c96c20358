"""A run's history, read from its output folder: the logs, and the step of the saved weights."""

import math
import pickletools
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...checkpoints.listing import list_checkpoints
from ...errors import UsageError
from ...integration.final_step import RESTORED, after_rollbacks
from .files import read_json, read_optional

STATE, GUARD, RECORD, AUDIT = "trainer_state.json", "guard.json", "hfplugins-run.json", "audit.json"
_MEASURED = ("watch/", "guard/", "retain/drift")  # the keys of checks, which end with one of the final weights

Line = dict[str, Any]
Series = dict[float, float]  # by step


@dataclass(frozen=True)
class History:
    """One run. `logged` and `surviving` have a series for each key of its logs."""

    folder: Path  # of the state that was read: the run's own, or a checkpoint's
    planned: int
    steps: int  # that were taken
    kept: int  # the step whose weights were saved
    logged: dict[str, Series]
    surviving: dict[str, Series]  # without what was undone, and by the step of the weights that were measured
    best: int | None  # the step with the best score, if the trainer kept track

    @property
    def only_sampled(self) -> bool:
        """Whether it is a prompt search that did not train its agent."""
        return "search/score" in self.logged and "ppo/loss/total" not in self.logged


def read_history(path: Path) -> History | None:
    """`path` is a run's folder, one of its checkpoints, or a trainer's state file. None if it holds no state."""
    if (found := _newest_state(path)) is None:
        return None
    file, state = found
    steps, lines, folder = state["global_step"], list(map(_numbers, state["log_history"])), file.parent
    _add_restored_steps(lines)
    has_ended = not folder.name.startswith("checkpoint-")
    kept = after_rollbacks(lines, _final_step(folder, state) if has_ended else steps)
    logged: dict[str, Series] = {}
    for line in lines:
        for key, value in line.items():  # a later line of one step wins, as the final weights' does
            logged.setdefault(key, {})[line["step"]] = value
    surviving = _surviving(lines, kept)
    for key, series in logged.items():
        if has_ended and key.startswith(_MEASURED) and not is_of_training(key) and steps in series:
            surviving.setdefault(key, {})[kept] = series[steps]
    counts = _numbers(state)
    return History(
        folder, counts.get("max_steps", steps), steps, kept, logged, surviving, counts.get("best_global_step")
    )


def _numbers(line: Line) -> Line:
    numbers = {
        key.removeprefix("eval_") if key.startswith("eval_watch/") else key: value
        for key, value in line.items()
        if isinstance(value, int | float)
    }
    if numbers.get("loss") == 0 and any(isinstance(v, float) and not math.isfinite(v) for v in numbers.values()):
        numbers["loss"] = math.nan  # the trainer's `logging_nan_inf_filter` made it 0, and left the gradient's norm
    return numbers


def _add_restored_steps(lines: list[Line]) -> None:
    """The first release logged only counts. The guard went back to its last check, and the anchor to its promotion."""
    for plugin in ("guard", "anchor"):
        good, rollbacks, promotions = 0, 0, 0
        for line in (line for line in lines if f"{plugin}/rollbacks" in line):
            if line[f"{plugin}/rollbacks"] > rollbacks:
                line.setdefault(plugin + RESTORED, good)
            elif plugin == "guard" or line.get("anchor/promotions", 0) > promotions:
                good = line["step"]
            rollbacks, promotions = line[f"{plugin}/rollbacks"], line.get("anchor/promotions", 0)


def is_of_training(key: str) -> bool:
    """Whether it was measured on the way to a step's weights, and not on them."""
    return not key.startswith(("eval_", *_MEASURED)) or key.endswith(("finetune_loss", "penalty"))


def _surviving(lines: list[Line], kept: int) -> dict[str, Series]:
    returns: dict[int, int] = {}  # from a step, to the one that was restored there
    values: dict[str, Series] = {}
    for line in lines:
        step: int = line["step"]
        for key, value in line.items():
            values.setdefault(key, {})[step if is_of_training(key) else returns.get(step, step)] = value
        if (restored := after_rollbacks([line], step)) != step:
            returns[step] = restored
    undone = [(to, step) for step, to in returns.items() if step <= kept]
    return {
        key: {s: v for s, v in series.items() if s <= kept and not any(to < s <= end for to, end in undone)}
        for key, series in values.items()
    }


def _final_step(folder: Path, state: dict[str, Any]) -> int:
    """The step that an ended run kept, by the file that knows best: its record, audit, verdict or arguments."""
    steps, record, audit = state["global_step"], read_optional(folder / RECORD), read_optional(folder / AUDIT)
    keys = {key for line in state["log_history"] for key in line}
    if record.get("steps_taken") == steps and isinstance(record.get("step"), int):
        return record["step"]
    if isinstance(audit.get("step"), int) and audit["step"] and "round/reward" in keys:  # 0 is an audit before training
        return audit["step"]
    guard = read_optional(folder / GUARD) if "guard/passed" in keys else {}  # or an earlier run left the verdict
    if isinstance(guard.get("step"), int):
        return guard["step"]
    best: Any = state.get("best_global_step")
    has_best = isinstance(best, int) and state.get("best_model_checkpoint")  # which is named even if never loaded
    return best if has_best and _loads_best(folder / f"checkpoint-{best}", folder) else steps


def _loads_best(*folders: Path) -> bool:
    """Whether the run had `load_best_model_at_end`. Its arguments are a pickle, which is listed and never run."""
    for path in (folder / "training_args.bin" for folder in folders):
        with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
            codes = ((code.name, value) for code, value, _ in pickletools.genops(pickled))
            values = (pair for pair in codes if "PUT" not in pair[0] and pair[0] != "MEMOIZE")
            return next(
                name == "NEWTRUE" for (_, key), (name, _) in pairwise(values) if key == "load_best_model_at_end"
            )
    return False


def _newest_state(path: Path) -> tuple[Path, dict[str, Any]] | None:
    """The state that is furthest on. The newest checkpoint of a running or killed run may be half written."""
    found = [(file, _read_state(file)) for file in ([path] if path.is_file() else path.glob(STATE))]
    errors = []
    for file in filter(Path.exists, (checkpoint / STATE for checkpoint in list_checkpoints(path))):
        try:
            found.append((file, _read_state(file)))
            break
        except UsageError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return max(found, key=lambda pair: pair[1]["global_step"], default=None)


def _read_state(path: Path) -> dict[str, Any]:
    state = read_json(path)
    steps, lines = state.get("global_step"), state.get("log_history")
    is_log = isinstance(lines, list) and all(isinstance(e, dict) and isinstance(e.get("step"), int) for e in lines)
    if not (isinstance(steps, int) and is_log):
        raise UsageError(f"{path} is not a trainer's state: it needs `global_step`, and a `log_history` with steps.")
    return state
