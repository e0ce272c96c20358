"""The checkpoint folders of a run. It imports no library, so that `hfplugins report` starts at once."""

import re
from pathlib import Path


def list_checkpoints(output_dir: Path) -> list[Path]:
    """The checkpoint folders of a run, newest first, complete or not."""
    found = [p for p in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name) and p.is_dir()]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))
