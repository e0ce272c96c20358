"""What lets one suite run on every supported release of the libraries. It imports none of them until it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError

import pytest

from hfplugins.cli.imports import when_imported
from hfplugins.errors import UsageError
from hfplugins.versions import NEEDS, is_at_least


def has(**oldest: str) -> bool:
    """Whether each library is of that release or later, as in `has(trl="1.0")`."""
    try:
        return all(is_at_least(library, version) for library, version in oldest.items())
    except PackageNotFoundError:
        return False


def needs(**oldest: str) -> pytest.MarkDecorator:
    """Skips a test of something that older libraries lack."""
    return pytest.mark.skipif(not has(**oldest), reason=f"needs {_named(oldest)}")


def before(**oldest: str) -> pytest.MarkDecorator:
    """Runs a test only where `needs` would skip it, as for a refusal."""
    return pytest.mark.skipif(has(**oldest), reason=f"is for releases before {_named(oldest)}")


@contextmanager
def works_or_names_its_needs(feature: str) -> Iterator[None]:
    """On older libraries the block must be refused with their versions, and the rest of the test is skipped."""
    if has(**NEEDS[feature]):
        yield
        return
    with pytest.raises(UsageError, match=rf"{feature} needs \w+ [\d.]+ or later \(found"):
        yield
    pytest.skip(f"refused, as it needs {_named(NEEDS[feature])}")


def spelt(names: dict) -> dict:
    """Training arguments under the names that the installed transformers has for them."""
    return {checkpointing(name): value for name, value in names.items()}


def checkpointing(name: str = "activation_checkpointing") -> str:
    """The name of an argument, method or attribute. Older transformers says `gradient_checkpointing` in each."""
    from hfplugins.compat import CHECKPOINTING

    return name.replace("activation_checkpointing", CHECKPOINTING)


def tokenised_pair(row: dict) -> dict:
    """A row of `prompt_ids`, `chosen_ids` and `rejected_ids`, under the names that the installed TRL has for them."""
    return row if has(trl="0.29") else {name.replace("_ids", "_input_ids"): ids for name, ids in row.items()}


def skip_recipes_on_old_libraries() -> None:
    """Skips a test when it begins a recipe that would be refused. One that does so in a process has `needs_recipes`."""
    if not has(**NEEDS["A recipe"]):
        when_imported("hfplugins.cli.run", lambda run: setattr(run, "require", lambda _: pytest.skip("needs recipes")))


def repair_old_libraries() -> None:
    """Where the libraries fail by themselves, with no plugin."""
    if not has(trl="0.29"):
        when_imported("trl.import_utils", _repair_trl)
    if not has(torch="2.9"):  # whose grouped product has no CPU kernel, though transformers 5.6 calls it
        when_imported(
            "transformers.integrations.moe", lambda moe: setattr(moe, "_can_use_grouped_mm", lambda *_: False)
        )


def _repair_trl(import_utils) -> None:
    """Make TRL 0.24's DPO, KTO, GRPO and RLOO run on transformers 5, as Unsloth does for its users."""
    from transformers import PreTrainedModel

    for name, flag in list(vars(import_utils).items()):
        if name.endswith("_available") and isinstance(flag, tuple):  # (False, None) is true
            setattr(import_utils, name, flag[0])
    PreTrainedModel.warnings_issued = {}


def _named(oldest: dict[str, str]) -> str:
    return " and ".join(f"{library} {version}" for library, version in oldest.items())


# On transformers 5, TRL 0.24 takes a prompt of messages to be two tokens long, and so trains on it.
masks_chat_prompts = needs(trl="0.29")
needs_recipes = needs(**NEEDS["A recipe"])
reads_calls = needs(**NEEDS["Reading tool calls"])
loads_adapters = needs(**NEEDS["An adapter in the folder of a full model"])  # by transformers' `from_pretrained`
READS_CALLS = has(**NEEDS["Reading tool calls"])
UNREAD_CHECKS = [] if READS_CALLS else ["tools", "needless_calls"]
