"""The folder that a comparison is written to."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from ..checkpoints.checkpoint import write_result
from ..distributed import ranks
from ..errors import UsageError, check_format_version
from ..evaluation import page
from ..lm.served import is_url
from ..messages import explained
from .page import comparison_page
from .result import FORMAT_VERSION, Comparison
from .store import digest

RESULT, PAGE = "compare.json", "compare.html"


def default_folder(tuned: str) -> Path:
    """`comparisons/support` for `runs/support`, and `comparisons/support-checkpoint-20` for a checkpoint of it."""
    parts = [tuned.rpartition("#")[2].rpartition("://")[2]] if is_url(tuned) else Path(os.path.abspath(tuned)).parts
    name = "-".join(parts[-2:]) if parts[-1].startswith("checkpoint-") else parts[-1]
    folder = Path("comparisons", re.sub(r"[^\w.-]+", "-", name).strip(".-") or "model")
    with suppress(OSError, ValueError, TypeError, KeyError):  # `a/final` must not replace the result of `b/final`
        earlier = json.loads((folder / RESULT).read_bytes())["tuned"]["name"]
        if not (is_url(tuned) or Path(earlier).absolute().is_relative_to(os.path.abspath(os.path.expanduser(tuned)))):
            return folder.with_name(f"{folder.name}-{digest(os.path.abspath(tuned))[:6]}")
    return folder


def check_folder(folder: Path) -> None:
    """It must be writable, and a result in it may only be an earlier one of ours."""
    with explained(f"Cannot write to {folder}", OSError):
        TemporaryFile(dir=next(path for path in (folder, *folder.absolute().parents) if path.exists())).close()
    page.check_replaceable(folder / PAGE, "compare", "`output_dir`")
    if (path := folder / RESULT).exists():
        version = None
        with suppress(OSError, ValueError, TypeError, KeyError):
            version = int(earlier["format_version"]) if "checks" in (earlier := json.loads(path.read_bytes())) else None
        if version is None:
            raise UsageError(f"{path} exists and is no earlier comparison. Choose another `output_dir`.")
        check_format_version(path, version, FORMAT_VERSION)


def save(found: Comparison) -> None:
    folder = Path(found.output_dir)
    with explained(f"Cannot write to {folder}", OSError):
        write_result(folder / RESULT, found.to_dict(), writes=ranks.rank() == 0)
    with ranks.failing_together():
        if ranks.rank() == 0:
            page.write(folder / PAGE, comparison_page(found))
