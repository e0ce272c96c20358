"""The sentiment script as it was for TRL 0.11, from the changes that the manual lists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "examples/sentiment.py"


def old_script() -> str:
    script = SCRIPT.read_text()
    for block in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/moving-from-trl.md").read_text(), re.DOTALL):
        old, new = ("".join(line[1:] for line in block.splitlines(True) if line[0] == sign) for sign in "-+")
        if script.count(new) != 1:
            raise ValueError(f"The manual lists a line that {SCRIPT.name} does not have:\n{new}")
        script = script.replace(new, old)
    return script
