"""Record a run of each kind that died after its second step: `python -m tests.crashes.record FOLDER`."""

import os
import sys
from pathlib import Path

import yaml

from tests.cli.project import ROOT, STOP, crash
from tests.cli.test_launch import launch

from .kinds import KINDS, write_inputs

ZERO3 = ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml", "-m", "hfplugins", "run"]
# No resume reads these, and together they are larger than the state.
UNREAD = ("README.md", "tokenizer*.json", "chat_template.jinja", "training_args.bin", "*.py")


def main(folder):
    write_inputs(folder)
    os.chdir(folder)
    for name, recipe in (KINDS | {"zero3": KINDS["retention"] | {"lora_dropout": 0}}).items():
        own = {"output_dir": name, "max_steps": 4, "save_steps": 2, "plugins": [*recipe.get("plugins", []), STOP]}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(recipe | own, sort_keys=False))
        if name == "zero3":
            Path("recipes").symlink_to(ROOT / "recipes")
            os.environ["CRASH_AFTER"] = "2"
            launch([*ZERO3, "zero3.yaml"], succeeds=False)
            Path("recipes").unlink()
        else:
            crash(f"{name}.yaml", 2)
        for path in [path for pattern in UNREAD for path in Path(name).rglob(pattern)]:
            path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
