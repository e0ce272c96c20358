"""Where the trainers of fine-tuning frameworks depart from the stock one. No framework is imported unless it runs."""

from transformers import Trainer

from .axolotl import Axolotl
from .framework import Framework
from .llamafactory import LlamaFactory
from .swift import Swift

_BY_PACKAGE = {"axolotl": Axolotl, "llamafactory": LlamaFactory, "swift": Swift}


def framework_of(trainer: Trainer) -> Framework:
    packages = (cls.__module__.partition(".")[0] for cls in type(trainer).__mro__)
    return next(filter(None, map(_BY_PACKAGE.get, packages)), Framework)(trainer)
