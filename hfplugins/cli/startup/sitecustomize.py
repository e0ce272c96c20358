"""Runs any module that it shadows, and then has this process's trainers take the plugins of `hfplugins wrap`."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (shadowed := PathFinder.find_spec(__name__)) and shadowed.loader:
        shadowed.loader.exec_module(module_from_spec(shadowed))
    if find_spec("hfplugins"):
        import_module("hfplugins.cli.wrap").follow()
    elif find_spec("transformers"):  # Python would pass over an exception here, and train without the plugins
        print(f"hfplugins: error: {sys.executable} has no hfplugins. Install it there.", file=sys.stderr, flush=True)
        os._exit(2)
