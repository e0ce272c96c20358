"""Drop-in subclasses of `transformers.Trainer`, each of which only builds its plugin."""

import inspect
from typing import Any

from transformers import Trainer

from ..plugin import Plugin
from .ewc import EWCCallback
from .lisa import LisaCallback
from .random_vaccine import RandomVaccineCallback
from .retain import RetainCallback
from .vaccine import VaccineCallback


class WithPlugin:
    """A mixin that gives a trainer's constructor the arguments of `plugin`, as keywords."""

    _plugin_class: type[Plugin]

    def __init_subclass__(cls, plugin: type[Plugin] | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if plugin is None:  # a user's subclass, which may have a constructor of its own
            cls.__signature__ = None  # type: ignore[attr-defined]
            return
        cls._plugin_class = plugin
        options = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(plugin).parameters.values()]
        parameters = [*inspect.signature(cls.__bases__[-1]).parameters.values(), *options]
        parameters.sort(key=lambda each: each.kind)  # the trainer may end in `**kwargs`, as Unsloth's do
        cls.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]  # for `help` and notebooks

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        names = inspect.signature(self._plugin_class).parameters
        plugin = self._plugin_class(**{name: kwargs.pop(name) for name in names if name in kwargs})
        super().__init__(*args, **kwargs)  # afterwards, since a wrong option should not wait for a model to load
        plugin.attach(self)


class RetainTrainer(WithPlugin, Trainer, plugin=RetainCallback):
    """`transformers.Trainer` with a `RetainCallback`, whose arguments it takes as keywords."""


class LisaTrainer(WithPlugin, Trainer, plugin=LisaCallback):
    """`transformers.Trainer` with a `LisaCallback`, whose arguments it takes as keywords."""


class EWCTrainer(WithPlugin, Trainer, plugin=EWCCallback):
    """`transformers.Trainer` with an `EWCCallback`, whose arguments it takes as keywords."""


class VaccineTrainer(WithPlugin, Trainer, plugin=VaccineCallback):
    """`transformers.Trainer` with a `VaccineCallback`, whose arguments it takes as keywords."""


class RandomVaccineTrainer(WithPlugin, Trainer, plugin=RandomVaccineCallback):
    """`transformers.Trainer` with a `RandomVaccineCallback`, whose arguments it takes as keywords."""
