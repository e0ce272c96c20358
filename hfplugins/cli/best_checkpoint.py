"""Whether a script's run ended on its best checkpoint. The trainer's state names one even if it was never loaded."""

import pickletools
import zipfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

_ARGUMENTS, _SETTING = "training_args.bin", "load_best_model_at_end"


def loaded_best_step(folder: Path, state: dict[str, Any]) -> int | None:
    """For the state of a run that has ended in `folder`."""
    step = state.get("best_global_step")
    if not (isinstance(step, int) and state.get("best_model_checkpoint")):
        return None
    for path in (folder / f"checkpoint-{step}" / _ARGUMENTS, folder / _ARGUMENTS):
        with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile):
            return step if _loads_best(path) else None
    return None


def _loads_best(path: Path) -> bool:
    """The arguments are a pickle, which is listed and never run."""
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    codes = ((code.name, value) for code, value, _ in pickletools.genops(pickled))
    values = (pair for pair in codes if "PUT" not in pair[0] and pair[0] != "MEMOIZE")
    return next(name == "NEWTRUE" for (_, key), (name, _) in pairwise(values) if key == _SETTING)
