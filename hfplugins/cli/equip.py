"""Giving a recipe's plugins to a trainer that other people's code has built."""

import weakref
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from ..distributed import ranks
from ..errors import UsageError
from ..plugin import Plugin
from .plugins import Entry, build_plugins
from .privacy import scrubbed
from .recipe import Recipe


def check_plugins(recipe: Recipe) -> list[Entry]:
    with scrubbed(recipe):
        return build_plugins(recipe)


def equip(trainer: Trainer, recipe: Recipe, on_training: Callable[[], object] = bool) -> None:
    entries = check_plugins(recipe)
    for entry in entries:
        plugin = entry.callback
        plugin.attach(trainer) if isinstance(plugin, Plugin) else trainer.add_callback(plugin)
    trainer.add_callback(_Witness(trainer, entries, on_training))


class _Witness(TrainerCallback):
    def __init__(self, trainer: Trainer, entries: list[Entry], on_training: Callable[[], object]) -> None:
        self._trainer, self._entries, self._on_training = weakref.proxy(trainer), entries, on_training

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        if gone := [each.name for each in self._entries if each.callback not in trainer.callback_handler.callbacks]:
            raise UsageError(f"The script has removed the plugin `{gone[0]}` from its trainer.")
        self._on_training()
        ranks.report(f"{trainer.__class__.__name__} trains with {', '.join(each.name for each in self._entries)}.")

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._trainer.save_state()  # for `hfplugins report`
