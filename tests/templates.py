"""TRL's chat templates, on the tokenizer with one token per byte."""

from pathlib import Path

import trl

from . import tiny

_FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in _FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# These take a message's content only as a list of parts, and drop a string.
TEXT_NAMES = [name for name in NAMES if not name.startswith(("idefics", "llava", "smolvlm"))]


def template(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer(name, special=()):
    built = tiny.tokenizer()
    built.chat_template, built.model_max_length = template(name), 10**6
    built.add_tokens(list(special), special_tokens=True)
    return built
