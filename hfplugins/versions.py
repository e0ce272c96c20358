"""The versions that a result was made with."""

from contextlib import suppress
from importlib import metadata
from platform import python_version

from . import __version__


def installed_versions(*libraries: str) -> dict[str, str]:
    """Of Python, this package, and those of the `libraries` that are installed."""
    versions = {"python": python_version(), "hfplugins": __version__}
    for library in libraries:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
