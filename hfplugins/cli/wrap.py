"""`hfplugins wrap`: the one place that patches a class, and only in the processes of the wrapped script or command.

No library is imported before the script imports it, since the script may first set variables such as
CUDA_VISIBLE_DEVICES, which are read on import.
"""

import argparse
import functools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import UsageError
from .imports import when_imported
from .recipe import read_plugins

_ORDER = "HFPLUGINS_WRAP"  # tells a command's processes the plugins' file, the user's folder, and a file to touch


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins wrap",
        description="Run a training script or command as it is, with plugins on every `transformers.Trainer` in it.",
        epilog="For example: hfplugins wrap --plugins FILE llamafactory-cli train config.yaml",
        allow_abbrev=False,
    )
    parser.add_argument("--plugins", required=True, metavar="FILE", help="YAML with a recipe's `plugins:` key")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="COMMAND", help="a script or program, and arguments")
    options = parser.parse_args(argv)
    name = options.command[0]
    is_script = Path(name).is_file() and (name.endswith(".py") or not shutil.which(name))
    if not (is_script or shutil.which(name)):
        raise UsageError(f"There is no script {name}, and no such program on the PATH.")
    read_plugins(options.plugins)
    if subprocess.run([sys.executable, "-m", __name__, options.plugins], check=False).returncode:
        return 2
    with TemporaryDirectory() as folder:
        trained = Path(folder, "trained")
        order = json.dumps([options.plugins, os.getcwd(), str(trained)])
        startup = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        if is_script:
            _patch_trainer(order)
            code = _run_script(options.command)
        else:
            code = _run_program(options.command, {_ORDER: order, "PYTHONPATH": os.pathsep.join(startup)})
        if code or trained.exists() or {"-h", "--help"} & set(options.command):
            return code
    raise UsageError(
        f"{name} ended without training a `transformers.Trainer`, so the plugins did nothing."
        + " If it starts other processes, put `python` before it." * is_script
    )


def follow() -> None:
    """In a process of a wrapped program."""
    _patch_trainer(os.environ.get(_ORDER))


def _run_script(command: list[str]) -> int:
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    return 0


def _run_program(command: list[str], env: dict[str, str]) -> int:
    """A scheduler's SIGTERM is passed on. Ctrl-C reaches the program by itself, and may have it save first."""
    with ExitStack() as stack:
        program = subprocess.Popen(command, env=os.environ | env)
        for number, handler in (signal.SIGINT, lambda *_: None), (signal.SIGTERM, lambda *_: program.terminate()):
            stack.callback(signal.signal, number, signal.signal(number, handler))
        code = program.wait()
    return code if code >= 0 else 128 - code


def _patch_trainer(order: str | None) -> None:
    """So that each trainer gets plugins of its own."""

    def patch(module: Any) -> None:
        original = module.Trainer.__init__

        @functools.wraps(original)
        def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
            from .equip import equip

            file, folder, trained = json.loads(order) if order else ("", "", "")
            if not (trained and Path(trained).parent.is_dir()):
                raise UsageError("`hfplugins wrap` cannot follow a command to another machine. Start it on each one.")
            original(trainer, *args, **kwargs)
            with chdir(folder):  # the script may have left it
                equip(trainer, read_plugins(file), Path(trained).touch)

        module.Trainer.__init__ = init

    when_imported("transformers.trainer", patch)


if __name__ == "__main__":  # builds the plugins once, so that a mistake in them shows before the script loads a model
    from .equip import check_plugins

    try:
        check_plugins(read_plugins(sys.argv[1]))
    except UsageError as error:
        sys.exit(f"hfplugins: error: {error}")
