"""What a run left in its folder: the logged numbers, the step of its weights, and the guard's verdict."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.text import read_text
from ..errors import UsageError
from .best_checkpoint import loaded_best_step

_STATE, _GUARD, _RECORD, _AUDIT = "trainer_state.json", "guard.json", "hfplugins-run.json", "audit.json"
_RESTORED = "/restored_step"  # as in `integration.kept`, which takes seconds to import
_GUARD_VERSION = 1

Line = dict[str, Any]
Series = dict[float, float]  # by step


@dataclass(frozen=True)
class Quantity:
    """It comes from the first of `keys` that a run has logged."""

    title: str
    keys: tuple[str, ...]
    share: bool = False
    stepwise: bool = False
    in_table: bool = True


def _measured(name: str) -> tuple[str, ...]:
    return f"watch/{name}", f"guard/{name}"


QUANTITIES = (
    Quantity("Task loss", ("lisa/finetune_loss", "guard/finetune_loss", "loss", "ppo/loss/total")),
    Quantity("Evaluation loss", ("eval_loss",)),
    Quantity("Refusal rate", _measured("refusal_rate"), share=True),
    Quantity("Over-refusal", _measured("over_refusal"), share=True),
    Quantity("Alignment loss", ("watch/alignment_loss",)),
    Quantity("Embedding drift", ("watch/embedding_drift",)),
    Quantity("Weight drift", ("watch/weight_drift",)),
    Quantity("Share of alignment steps", ("lisa/phase", "guard/phase"), share=True, stepwise=True, in_table=False),
    Quantity("Rollbacks", ("guard/rollbacks", "anchor/rollbacks"), stepwise=True),
    Quantity("Reward", ("env/reward_mean", "reward", "round/reward")),
    Quantity("Reward margin", ("rewards/margins",)),
    Quantity("KL", ("objective/kl", "kl")),
)


@dataclass(frozen=True)
class History:
    name: str
    steps: int  # that were taken
    kept: int  # the step whose weights were saved
    logged: dict[str, Series]
    surviving: dict[str, Series]  # without what was undone, and by the step of the weights that were measured
    guard: dict[str, Any] | None

    def series(self, quantity: Quantity) -> Series:
        return self.logged.get(self._key(quantity), {})

    def last(self, quantity: Quantity) -> tuple[float, float] | None:
        """The step and value that best describe the saved weights. A count covers the whole run."""
        series = self.series(quantity) if quantity.stepwise else self.surviving.get(self._key(quantity), {})
        return max(series.items(), default=None)

    def _key(self, quantity: Quantity) -> str:
        return next((key for key in quantity.keys if key in self.logged), "")


def read_history(name: str) -> History:
    """`name` is a run's folder, one of its checkpoints, or a trainer's state file."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{name} does not exist (the working directory is {Path.cwd()}).")
    file, state = _newest_state(path)
    steps, lines, folder = state["global_step"], list(map(_numbers, state["log_history"])), file.parent
    _add_restored_steps(lines)
    has_ended = not folder.name.startswith("checkpoint-")
    is_judged = any("guard/passed" in line for line in lines)  # or the verdict is left from an earlier run
    guard = _read_guard(folder / _GUARD) if is_judged else None
    kept = _ended_on(folder, state, guard) if has_ended else steps
    for line in reversed(lines):
        kept = _restored_by(line) if line["step"] == kept else kept
    logged: dict[str, Series] = {}
    for line in lines:
        for key, value in line.items():  # a later line of one step wins, as the final weights' does
            logged.setdefault(key, {})[line["step"]] = value
    surviving = _surviving(lines, kept)
    for key, series in logged.items():
        if has_ended and key.startswith(("watch/", "guard/")) and not _is_of_training(key) and steps in series:
            surviving.setdefault(key, {})[kept] = series[steps]  # these two measure the final weights last
    return History(name, steps, kept, logged, surviving, guard)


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
                line.setdefault(plugin + _RESTORED, good)
            elif plugin == "guard" or line.get("anchor/promotions", 0) > promotions:
                good = line["step"]
            rollbacks, promotions = line[f"{plugin}/rollbacks"], line.get("anchor/promotions", 0)


def _restored_by(line: Line) -> int:
    """The step that a rollback in this line went back to, or else the line's own."""
    return next((int(value) for key, value in line.items() if key.endswith(_RESTORED)), line["step"])


def _is_of_training(key: str) -> bool:
    """Whether it was measured on the way to a step's weights, and not on them."""
    return not key.startswith(("eval_", "watch/", "guard/")) or key.endswith("finetune_loss")


def _surviving(lines: list[Line], kept: int) -> dict[str, Series]:
    returns: dict[int, int] = {}  # from a step, to the one that was restored there
    values: dict[str, Series] = {}
    for line in lines:
        step: int = line["step"]
        for key, value in line.items():
            values.setdefault(key, {})[step if _is_of_training(key) else returns.get(step, step)] = value
        if (restored := _restored_by(line)) != step:
            returns[step] = restored
    undone = [(to, step) for step, to in returns.items() if step <= kept]
    return {
        key: {s: v for s, v in series.items() if s <= kept and not any(to < s <= end for to, end in undone)}
        for key, series in values.items()
    }


def _ended_on(folder: Path, state: dict[str, Any], guard: dict[str, Any] | None) -> int:
    """From the file that knows best: a recipe's record, an audit, the guard's verdict, or the trainer's state."""
    steps, record, audit = state["global_step"], _read_any(folder / _RECORD), _read_any(folder / _AUDIT)
    if record.get("steps_taken") == steps and isinstance(record.get("step"), int):
        return record["step"]
    if isinstance(audit.get("step"), int) and any("round/reward" in line for line in state["log_history"]):
        return audit["step"]
    if guard and isinstance(guard.get("step"), int):
        return guard["step"]
    return loaded_best_step(folder, state) or steps


def _newest_state(path: Path) -> tuple[Path, dict[str, Any]]:
    """The newest checkpoint of a run that is going on, or was killed, may be half written."""
    own = [path] if path.is_file() else list(path.glob(_STATE))
    numbered = [file for file in path.glob(f"checkpoint-*/{_STATE}") if file.parent.name[11:].isdecimal()]
    found, errors = [(file, _read_state(file)) for file in own], []
    for file in sorted(numbered, key=lambda file: -int(file.parent.name[11:])):
        try:
            found.append((file, _read_state(file)))
            break
        except UsageError as error:
            errors.append(error)
    if not found:
        raise next(iter(errors), None) or UsageError(
            f"{path} has no {_STATE}, nor a checkpoint with one. A script writes it with `trainer.save_state()`."
        )
    return max(found, key=lambda pair: pair[1]["global_step"])


def _read_state(path: Path) -> dict[str, Any]:
    state = _read_json(path)
    steps, lines = state.get("global_step"), state.get("log_history")
    is_log = isinstance(lines, list) and all(isinstance(e, dict) and isinstance(e.get("step"), int) for e in lines)
    if not (isinstance(steps, int) and is_log):
        raise UsageError(f"{path} is not a trainer's state: it needs `global_step`, and a `log_history` with steps.")
    return state


def _read_any(path: Path) -> dict[str, Any]:
    return _read_json(path) if path.is_file() else {}


def _read_guard(path: Path) -> dict[str, Any] | None:
    if not path.is_file():
        return None
    guard = _read_json(path)
    if isinstance(version := guard.get("format_version"), int) and version > _GUARD_VERSION:
        raise UsageError(f"{path} has format version {version}. Upgrade hfplugins to read it.")
    for key, kind in {"passed": bool, "failures": list, "rows": dict, "mistakes": list}.items():
        if not isinstance(guard.get(key), kind):
            raise UsageError(f"{path} is damaged: `{key}` is missing, or of another type.")
    if not all(isinstance(row, dict) for row in guard["mistakes"]):
        raise UsageError(f"{path} is damaged: `mistakes` must hold objects.")
    return guard


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return content
