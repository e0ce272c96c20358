"""The installed libraries' versions, and the features that need later ones than the package does."""

from contextlib import suppress
from importlib import metadata
from platform import python_version

from packaging.version import Version

from . import __version__
from .errors import UsageError

# By feature, as the subject of a sentence: the oldest release of each library.
NEEDS: dict[str, dict[str, str]] = {
    "Side data of preferences for KTOTrainer": {"trl": "1.14.1"},
    "Side data of preferences with `tools`": {"trl": "0.29"},
    "Reading tool calls": {"transformers": "5.17", "trl": "1.14.1"},
    "A recipe": {"transformers": "5.26", "trl": "1.20", "peft": "0.22", "datasets": "5.1", "accelerate": "1.15"},
    "Under transformers 5.24 or later, a prefix or soft prompt": {"peft": "0.22"},
    "Context Tuning of Gemma's cache": {"peft": "0.20"},
    "An adapter in the folder of a full model": {"peft": "0.19.1"},
    "ZeRO-1 or -2 with optimizer offload and over two accumulation steps": {"deepspeed": "0.19.9"},
    "VaccineDPOTrainer": {"trl": "0.29"},
}


def is_at_least(library: str, version: str) -> bool:
    return Version(Version(metadata.version(library)).base_version) >= Version(version)


def require(feature: str) -> None:
    """Call before the feature's work begins. `feature` is a key of `NEEDS`."""
    if old := {name: least for name, least in NEEDS[feature].items() if not is_at_least(name, least)}:
        found = " and ".join(f"{name} {least} or later (found {metadata.version(name)})" for name, least in old.items())
        raise UsageError(f"{feature} needs {found}. Upgrade, or use an environment of its own.")


def require_prompt_learning() -> None:
    """An older PEFT misses that transformers has renamed the cache, and silently generates other text."""
    if is_at_least("transformers", "5.24"):
        require("Under transformers 5.24 or later, a prefix or soft prompt")


def installed_versions(*libraries: str) -> dict[str, str]:
    """Of Python, this package, and those of the `libraries` that are installed."""
    versions = {"python": python_version(), "hfplugins": __version__}
    for library in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
