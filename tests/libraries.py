"""What lets one suite run on every supported release of the libraries. It imports none of them until it is used."""

import pytest

from hfplugins.cli.imports import when_imported
from hfplugins.versions import is_at_least


def has(**oldest: str) -> bool:
    """Whether each library is of that release or later, as in `has(trl="1.0")`."""
    return all(is_at_least(library, version) for library, version in oldest.items())


def needs(**oldest: str) -> pytest.MarkDecorator:
    """Skips a test of something that older libraries lack."""
    return pytest.mark.skipif(not has(**oldest), reason=f"needs {_named(oldest)}")


def before(**oldest: str) -> pytest.MarkDecorator:
    """Runs a test only where `needs` would skip it, as for a refusal."""
    return pytest.mark.skipif(has(**oldest), reason=f"is for releases before {_named(oldest)}")


def spelt(names: dict) -> dict:
    """Training arguments under the names that the installed transformers has for them."""
    return {checkpointing(name): value for name, value in names.items()}


def checkpointing(name: str = "activation_checkpointing") -> str:
    """The name of an argument, method or attribute. Older transformers says `gradient_checkpointing` in each."""
    from transformers import PreTrainedModel

    is_renamed = hasattr(PreTrainedModel, "activation_checkpointing_enable")
    return name if is_renamed else name.replace("activation_checkpointing", "gradient_checkpointing")


def repair_old_trl() -> None:
    """Make TRL 0.24's DPO, KTO, GRPO and RLOO run on transformers 5, as Unsloth does for its users."""

    def repair(import_utils):
        from transformers import PreTrainedModel

        for name, flag in list(vars(import_utils).items()):
            if name.endswith("_available") and isinstance(flag, tuple):  # (False, None) is true
                setattr(import_utils, name, flag[0])
        PreTrainedModel.warnings_issued = {}

    if not has(trl="0.29"):
        when_imported("trl.import_utils", repair)


def _named(oldest: dict[str, str]) -> str:
    return " and ".join(f"{library} {version}" for library, version in oldest.items())
