"""TRL's chat templates, on the tokenizer with one token per byte.

An older TRL has few or none. `make floors` sets CHAT_TEMPLATES to the newest one's `trl/chat_templates`.
"""

import os
from pathlib import Path

import pytest
import trl

from hfplugins.versions import is_at_least

from . import tiny

_FOLDER = Path(os.environ.get("CHAT_TEMPLATES") or Path(trl.__file__).parent / "chat_templates")
NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# These take a message's content only as a list of parts, and drop a string.
TEXT_NAMES = [name for name in NAMES if not name.startswith(("idefics", "llava", "smolvlm"))]


def template(name):
    if name not in NAMES and not is_at_least("trl", "1.20"):
        pytest.skip(f"this TRL has no chat template {name}", allow_module_level=True)
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, special=()):
    built = tiny.tokenizer()
    built.chat_template, built.model_max_length = template(name), 10**6
    built.add_tokens(list(special), special_tokens=True)
    return built
