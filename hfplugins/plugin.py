"""`Plugin`, the base class of every method, and `Host`, all that a method sees of its trainer."""

from typing import Any

from transformers import Trainer

from .errors import UsageError
from .integration import binding
from .integration.hooks import Hooks
from .integration.host import BaseHost, Host

__all__ = ["BaseHost", "Host", "Plugin"]


class Plugin(Hooks):
    """A callback that can also change batches, activations, the loss and gradients.

    Override the `Hooks` that your method needs; `docs/writing-a-plugin.md` describes them. The stock callback events
    work as usual, except `on_init_end` and `on_train_begin`, through which a plugin binds to its trainer.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for event in ("on_init_end", "on_train_begin"):
            if getattr(cls, event) is not getattr(Plugin, event):
                raise TypeError(f"{cls.__name__} overrides `{event}`, which binds a plugin. Override `setup` instead.")

    def attach(self, trainer: Trainer) -> None:
        """Add this plugin to `trainer`, for when the trainer cannot be found among the callers of an event."""
        if not isinstance(trainer, Trainer):
            raise UsageError(f"A plugin attaches to a `transformers.Trainer`; got {type(trainer).__name__}.")
        binding.attach(self, trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        binding.attach_to_caller(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        binding.begin(self, state)

    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        binding.begin_push(self)
