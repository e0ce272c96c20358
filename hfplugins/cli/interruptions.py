"""What can end a run from outside: a full disk, and another run in its folder."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..distributed import ranks
from ..errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_TORCH_WRITE_FAILED = re.compile(r"failed writing file|unexpected pos|iostream error")  # all that `torch.save` says
_LITTLE_ROOM = 2**24


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder, and name a full disk as the cause of what the libraries raise."""
    try:
        with ExitStack() as held:
            if ranks.gather(ranks.index() == 0 and _is_taken(folder, held))[0]:
                raise UsageError(f"Another run is writing to {folder}. End it first, or choose another `output_dir`.")
            yield
    except Exception as error:
        if not _is_disk_full(error, folder):
            raise
        raise UsageError(
            f"There is no space left on the disk while writing to {folder}. Free some, and the same command goes on "
            "from the newest complete checkpoint."
        ) from error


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
    if any(os.strerror(code) in str(error) for code in _NO_ROOM):  # safetensors has the text, and no `errno`
        return True
    return bool(_TORCH_WRITE_FAILED.search(str(error))) and shutil.disk_usage(folder).free < _LITTLE_ROOM
