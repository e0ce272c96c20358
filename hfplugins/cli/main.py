"""The entry point. It imports no library that takes time until a command needs it."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..errors import GuardError, UsageError

# Each is a module with a `main`.
_COMMANDS = {
    "run": "train from a YAML recipe, or resume its run",
    "check": "find a recipe's mistakes without loading weights, and say what `run` would do",
    "wrap": "run a training script as it is, with plugins on its trainers",
    "compare": "show what fine-tuning made worse, with the answers side by side",
    "report": "show each run's result and saved weights, in a table and on a page",
    "demo": "fine-tune a small model with and without a plugin, and compare",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hfplugins",
        description="Published training methods as plugins for the Hugging Face Trainer.",
        epilog="`hfplugins COMMAND --help` describes a command.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hfplugins {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # TRL reports every trainer that it builds, and datasets every load. Both read these when they are imported.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    try:
        command = parser.parse_args(argv[:1] or ["--help"]).command
        return import_module(f".{command}", __package__).main(argv[1:])
    except UsageError as error:
        print(f"hfplugins: error: {error}", file=sys.stderr)
        return 3 if isinstance(error, GuardError) else 2
    except KeyboardInterrupt:
        print("hfplugins: interrupted.", file=sys.stderr)
        return 130
    except SystemExit as stop:  # argparse leaves this way
        if not isinstance(stop.code, int):
            raise
        return stop.code
