"""What a run left in its folder: the logged numbers, and the guard's verdict."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from .text import read_text

_STATE, _GUARD = "trainer_state.json", "guard.json"
_GUARD_VERSION = 1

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
    steps: int
    logged: dict[str, Series]
    guard: dict[str, Any] | None

    def series(self, quantity: Quantity) -> Series:
        return next((self.logged[key] for key in quantity.keys if key in self.logged), {})


def read_history(name: str) -> History:
    """`name` is a run's folder, one of its checkpoints, or a trainer's state file."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{name} does not exist (the working directory is {Path.cwd()}).")
    steps, lines = _newest_state(path)
    logged: dict[str, Series] = {}
    for line in lines:
        for key, value in line.items():
            if isinstance(value, int | float):  # a later line of one step wins, as the final weights' does
                plain = key.removeprefix("eval_") if key.startswith("eval_watch/") else key
                logged.setdefault(plain, {})[line["step"]] = value
    verdict = (path if path.is_dir() else path.parent) / _GUARD  # which may be left from an earlier run
    return History(name, steps, logged, _read_guard(verdict) if "guard/passed" in logged else None)


def _newest_state(path: Path) -> tuple[int, list[dict[str, Any]]]:
    """The newest checkpoint of a run that is going on, or was killed, may be half written."""
    own = [path] if path.is_file() else list(path.glob(_STATE))
    numbered = [file for file in path.glob(f"checkpoint-*/{_STATE}") if file.parent.name[11:].isdecimal()]
    found, errors = list(map(_read_state, own)), []
    for file in sorted(numbered, key=lambda file: -int(file.parent.name[11:])):
        try:
            found.append(_read_state(file))
            break
        except UsageError as error:
            errors.append(error)
    if not found:
        raise next(iter(errors), None) or UsageError(
            f"{path} has no {_STATE}, nor a checkpoint with one. A script writes it with `trainer.save_state()`."
        )
    return max(found, key=lambda state: state[0])


def _read_state(path: Path) -> tuple[int, list[dict[str, Any]]]:
    state = _read_json(path)
    steps, lines = state.get("global_step"), state.get("log_history")
    is_log = isinstance(lines, list) and all(isinstance(e, dict) and isinstance(e.get("step"), int) for e in lines)
    if not (isinstance(steps, int) and is_log):
        raise UsageError(f"{path} is not a trainer's state: it needs `global_step`, and a `log_history` with steps.")
    return steps, state["log_history"]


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
