"""The rules of docs/architecture.md that `lint-imports` cannot see."""

import ast
from pathlib import Path

from transformers import Trainer

import hfplugins
import hfplugins.ppo

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "hfplugins"
ZERO_ATTRIBUTES = {"ds_id", "ds_shape", "ds_numel", "ds_tensor", "_hp_mapping"}


def files_that_use(names):
    """As an attribute of anything but the object itself, or as a string for `getattr` and the like."""

    def name_of(node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            return node.attr
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None

    trees = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
    return {path for path, tree in trees.items() if names & set(map(name_of, ast.walk(tree)))}


def test_only_the_host_reaches_into_a_trainer():
    private = {name for name in vars(Trainer) if name.startswith("_") and not name.endswith("__")}
    assert {path.rpartition("/")[0] for path in files_that_use(private)} == {"integration"}


def test_only_the_shards_know_how_zero_keeps_a_weight():
    assert {path.rpartition("/")[0] for path in files_that_use(ZERO_ATTRIBUTES)} == {"distributed"}


def test_only_one_module_applies_a_chat_template():
    assert files_that_use({"apply_chat_template"}) == {
        "lm/chat_template.py",
        "comparison/harness.py",  # for the harness
        "integration/trainers/axolotl.py",  # which hands `lm/` Axolotl's template in the tokenizer's place
    }


def test_every_public_name_imports_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")])
    for module in (hfplugins, hfplugins.ppo):
        assert [name for name in module.__all__ if not (hasattr(module, name) and name in manual)] == []
