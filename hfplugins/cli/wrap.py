"""`hfplugins wrap`: the one place that patches a class, and only in its own process.

No library is imported before the script imports it, since the script may first set variables such as
CUDA_VISIBLE_DEVICES, which are read on import.
"""

import argparse
import functools
import runpy
import subprocess
import sys
import weakref
from contextlib import chdir
from pathlib import Path
from typing import Any

from ..errors import UsageError
from .imports import when_imported
from .privacy import scrubbed
from .recipe import Recipe, read_plugins

_TRAINER_MODULE = "transformers.trainer"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="hfplugins wrap",
        description="Run a training script as it is, with plugins on every `transformers.Trainer` that it creates.",
        epilog="On several devices: accelerate launch -m hfplugins wrap --plugins FILE SCRIPT ...",
        allow_abbrev=False,
    )
    parser.add_argument("--plugins", required=True, metavar="FILE", help="YAML with a recipe's `plugins:` key")
    parser.add_argument("command", nargs=argparse.PARSER, metavar="SCRIPT", help="the script and its arguments")
    options = parser.parse_args(argv)
    script, *arguments = options.command
    if not Path(script).is_file():
        raise UsageError(f"There is no script {script}. Give the path of a Python file, without `python` before it.")
    recipe = read_plugins(options.plugins)
    if subprocess.run([sys.executable, "-m", __name__, options.plugins], check=False).returncode:
        return 2
    wrapper = _Wrapper(recipe)
    when_imported(_TRAINER_MODULE, lambda module: wrapper.patch(module.Trainer))
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code or {"-h", "--help"} & set(arguments):
            raise SystemExit(stop.code or 0) from None
    if not wrapper.trained:
        raise UsageError(
            f"{script} ended without training a `transformers.Trainer` in this process, so the plugins did nothing. "
            "If it starts other processes, wrap the script that those run."
        )
    return 0


class _Wrapper:
    """Patches `Trainer.__init__` so that each trainer gets plugins of its own."""

    def __init__(self, recipe: Recipe) -> None:
        self.trained = False
        self._recipe, self._folder = recipe, Path.cwd()

    def patch(self, cls: Any) -> None:
        original = cls.__init__

        @functools.wraps(original)
        def init(trainer: Any, *args: Any, **kwargs: Any) -> None:
            original(trainer, *args, **kwargs)
            self._equip(trainer)

        cls.__init__ = init

    def _equip(self, trainer: Any) -> None:
        from transformers import TrainerCallback

        from ..distributed import ranks
        from ..plugin import Plugin
        from .plugins import build_plugins

        with chdir(self._folder), scrubbed(self._recipe):  # the script may have left it
            entries = build_plugins(self._recipe)
        for entry in entries:
            plugin = entry.callback
            plugin.attach(trainer) if isinstance(plugin, Plugin) else trainer.add_callback(plugin)
        wrapper, owner = self, weakref.proxy(trainer)

        class Witness(TrainerCallback):
            def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
                if gone := [e.name for e in entries if e.callback not in owner.callback_handler.callbacks]:
                    raise UsageError(f"The script has removed the plugin `{gone[0]}` from its trainer.")
                wrapper.trained = True
                ranks.report(f"{owner.__class__.__name__} trains with {', '.join(e.name for e in entries)}.")

            def on_train_end(self, *args: Any, **kwargs: Any) -> None:
                owner.save_state()  # for `hfplugins report`

        trainer.add_callback(Witness())


if __name__ == "__main__":  # builds the plugins once, so that a mistake in them shows before the script loads a model
    from .plugins import build_plugins

    try:
        with scrubbed(listed := read_plugins(sys.argv[1])):
            build_plugins(listed)
    except UsageError as error:
        sys.exit(f"hfplugins: error: {error}")
