"""Which of a recipe's values may be written down or printed.

No list of names can know secrets, so the list here is of what is public: numbers, choices, and the names of models,
files and columns. All else is private, and so is every argument of a user's own callback.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import lru_cache
from typing import Any

from ..errors import UsageError
from ..messages import printable
from .recipe import Recipe, flag_value, parse_flags
from .values import convert
from .yaml_text import Bare

HIDDEN = "<hidden>"

_NAMES = re.compile(
    r"(\w+_)?(strategy|type|mode|backend|columns?|dataset|modules|model|name_or_path|revision|separator|label|dtype)"
    r"|dataset_(name|config|encoding|text_field|\w+_split)|datasets|(eos|pad)_token|lora_\w+|bnb_\w+|\w+_fn"
    r"|name|trainer|output_dir|resume_from_checkpoint|chat_template_path|attn_implementation|optim|fsdp|debug|report_to"
    r"|metric(_for_best_model)?|label_names|length_column_name|include_\w+|pad_to_multiple_of|hub_model_id|scope"
    r"|estimator|reward_funcs|rollout_func|scorer|target|tasks?|variant|kl_penalty|score_scaling|reference"
    r"|log_(level\w*|with)"
)
_NAME_OR_CONTENT = ("probes", "benign_probes", "prompts", "judge", "deepspeed", "fsdp_config", "accelerator_config")
# Known credentials may be replaced between a stop and its resume. Nothing's privacy depends on this list.
_CREDENTIAL = re.compile(r"^token$|(hub|hf|auth|access|api)_token|secret|password|credential|(api|access)_?key", re.I)
_CREDENTIAL_IN_URL = re.compile(r"(?<=://)[^/@\s]+@|\?\S*")
_URL = re.compile(r"\w+://?[^\s`'\"]+")  # a path has lost one slash
_DIGEST = re.compile(r"<digest [0-9a-f]{8}>")
_SHORTEST_SCRUBBED = 6  # characters; a shorter text would match other words
_SHORTEST_CUT, _LONGEST_CUT = 24, 200  # to which a message may shorten a value


def plain(key: str, value: Any) -> Any:
    """`value` as JSON would give it back, without known credentials. It is what a resume compares."""
    if value and _CREDENTIAL.search(key):
        return HIDDEN
    if isinstance(value, dict):
        return {str(name): plain(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain("", item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        return _CREDENTIAL_IN_URL.sub("", value) if "://" in value else value
    # Of any other default of a plugin only the type is kept, since its repr may hold an address.
    return value if isinstance(value, int | float | None) else f"<{type(value).__name__}>"


def is_public(key: str, value: Any, *, ours: bool) -> bool:
    """`ours` is false for an argument of a user's own callback, where even a number may be a PIN."""
    if isinstance(value, bool | None) or value in ("", [], {}, HIDDEN):
        return True
    if not ours or _CREDENTIAL.search(key):
        return False
    if all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value])):
        return True
    if any("://" in leaf for leaf in _leaves(value)):
        return False
    if key in _NAME_OR_CONTENT:
        return isinstance(value, str) and not value.startswith(("{", "["))
    return bool(_NAMES.fullmatch(key))


def digest(value: Any, salt: str) -> str:
    """Salted, and slow so that guessing is. It is too short to single out a long secret among its look-alikes."""
    text = json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True)
    return f"<digest {_scrypt(text, salt)}>"


def is_digest(value: Any) -> bool:
    return isinstance(value, str) and bool(_DIGEST.fullmatch(value))


def shown_flags(recipe: Recipe, launcher_keys: Collection[str] = ()) -> list[str]:
    """The flags for a command that is printed, with a placeholder for each private value."""
    shown = []
    for name, words in parse_flags(recipe.flags).items():
        *owner, key = name.split(".")
        ours = not owner or _is_built_in(recipe, owner[-1])
        if not ((name in launcher_keys) or is_public(key, _guessed(flag_value(words)), ours=ours)):
            words = [f"<{key.upper()}>"]
        shown += [f"--{name}={words[0]}"] if len(words) == 1 and re.match(r"-\D", words[0]) else [f"--{name}", *words]
    return shown


@contextmanager
def scrubbed(recipe: Recipe) -> Iterator[None]:
    """Take the recipe's possible secrets out of a refusal, which may quote a value or a library's own message."""
    try:
        yield
    except UsageError as error:
        message = str(error)
        for name, text in sorted(_secrets(recipe), key=lambda pair: -len(pair[1])):
            cuts = (text[:end] for end in range(min(len(text), _LONGEST_CUT), _SHORTEST_CUT, -1))
            for quoted in (text, *cuts):
                message = message.replace(quoted, f"<{name}>")
        error.args = (printable(_URL.sub(lambda url: re.sub(r"(?<=/)[^/@]+:[^/]*@|\?.*", "", url[0]), message)),)
        raise


def _secrets(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Texts such as prompts are left in, since an error about one is the clearer for quoting it."""
    values: list[tuple[str, Any]] = [(f"env.{name}", text) for name, text in recipe.env.items()]
    for key, value in [*recipe.settings.items(), *recipe.setting_flags.items()]:
        values += _credentials(key, _guessed(value) if isinstance(value, Bare) else value)
    own = [pair for entry in recipe.plugins if ":" in entry["name"] for pair in entry.items()]
    flags = ((*flag.partition("."), value) for flag, value in recipe.plugin_flags.items())
    own += [(key, value) for plugin, _, key, value in flags if not _is_built_in(recipe, plugin)]
    values += [(key, value) for key, value in own if not re.fullmatch(r"name|\w+_(fn|dataset)", str(key))]
    for name, value in values:
        texts = {*_leaves(value), *_leaves(_guessed(value))}
        yield from ((name, text) for text in texts if len(text) >= _SHORTEST_SCRUBBED)


def _credentials(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _CREDENTIAL.search(key) or key in ("headers", "proxies"):
        yield key, value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _credentials(str(name), item)


def _is_built_in(recipe: Recipe, plugin: str) -> bool:
    """A user's class may have the name of a built-in plugin, and is then told apart by a number."""
    names, stem = [entry["name"] for entry in recipe.plugins], re.sub(r"_\d+$", "", plugin)
    classes = (name.partition(":")[2].lower().removesuffix("callback").removesuffix("plugin") for name in names)
    return stem in names and stem.replace("_", "") not in classes


def _guessed(value: Any) -> Any:
    """A value as it would be read where no type is declared."""
    try:
        return convert("", value, Any)
    except UsageError:
        return value


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _number(text: str) -> int | float:
    """So that 5 and 5.0 are one value."""
    return int(number) if (number := float(text)).is_integer() else number


@lru_cache(maxsize=256)
def _scrypt(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=4).hex()
