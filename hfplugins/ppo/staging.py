"""Saving over an earlier checkpoint so that an interruption at any point leaves the old one or the new one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..checkpoints import checkpoint
from ..distributed import ranks

_STAGE = ".partial"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Where to write a checkpoint that is meant for `folder`, which may hold other files of the user's too."""
    settle(folder)
    is_vacant = ranks.gather(not (folder.is_dir() and any(folder.iterdir())))[0]
    yield folder if is_vacant else _stage_of(folder)
    settle(folder)


def settle(folder: Path) -> None:
    """Move a complete save into place, or finish doing so, and drop one that is not complete. Every rank must call."""
    with ranks.failing_together():
        if ranks.index() == 0 and (folder / _STAGE).exists():
            if checkpoint.was_completed(stage := _stage_of(folder)):
                # The manifest goes last, since until then it says that the rest is worth moving.
                for path in sorted(filter(Path.is_file, stage.rglob("*")), key=lambda p: p.name == "manifest.json"):
                    if not ((place := folder / path.relative_to(stage)).name == "README.md" and place.exists()):
                        place.parent.mkdir(parents=True, exist_ok=True)
                        path.replace(place)
            shutil.rmtree(folder / _STAGE)


def _stage_of(folder: Path) -> Path:
    return folder / _STAGE / "checkpoint"
