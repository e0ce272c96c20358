"""What a running `Trainer` keeps in its local variables only, and hands to no callback."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..errors import UsageError


def trainer_frames() -> Iterator[dict[str, Any]]:
    """The local variables of each calling method of a `Trainer`, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), Trainer):
            yield frame.f_locals
        frame = frame.f_back


def locals_with(trainer: Trainer, *names: str) -> dict[str, Any] | None:
    """The local variables of the innermost calling method of `trainer` that has all these."""
    return next((own for own in trainer_frames() if own["self"] is trainer and all(n in own for n in names)), None)


def resumed_checkpoint(trainer: Trainer) -> Path | None:
    if (own := locals_with(trainer, "resume_from_checkpoint")) is not None:
        return Path(checkpoint) if (checkpoint := own["resume_from_checkpoint"]) else None
    if trainer.state.global_step:
        raise UsageError(f"{type(trainer).__name__} resumes through a loop of its own, which plugins cannot follow.")
    return None
