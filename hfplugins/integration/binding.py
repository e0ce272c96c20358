"""How a plugin finds its trainer, and what it keeps from one `train()` to the next."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import Trainer

from ..checkpoints.checkpoint import require_complete
from ..checkpoints.listing import list_checkpoints
from ..errors import UsageError
from ..isolation import Patches
from . import hub
from .callers import resumed_checkpoint, trainer_frames
from .hooks import Hooks, plugins_of
from .saving import Snapshots
from .seam import Seam


@dataclass
class _Binding:
    attached: Callable[[], Trainer | None] = lambda: None
    kept: Snapshots = field(default_factory=Snapshots)


# Kept apart from the plugins, so that a subclass need not call `super().__init__()` and stays picklable.
_bindings: dict[int, _Binding] = {}


def attach(plugin: Hooks, trainer: Trainer) -> None:
    if not _lists(trainer, plugin):
        trainer.add_callback(plugin)
    _binding(plugin).attached = weakref.ref(trainer)
    if "train" not in vars(trainer):
        once = Patches()
        once.wrap(trainer, "train", _ResumeCheck(trainer, once))


def attach_to_caller(plugin: Hooks) -> None:
    if (trainer := _calling_trainer(plugin)) is not None:
        attach(plugin, trainer)


def begin(plugin: Hooks, state: Any) -> None:
    """Open the seam for all of the trainer's plugins, unless an earlier one of them has."""
    trainer = _calling_trainer(plugin) or _binding(plugin).attached()
    if trainer is None or trainer.state is not state:
        raise UsageError(
            f"{type(plugin).__name__} cannot find the `transformers.Trainer` that runs it. Pass it in "
            "`callbacks=[...]` itself, not inside another callback, or call `plugin.attach(trainer)`."
        )
    if (seam := Seam.of(trainer)) is not None:
        if seam.state is state:
            return
        seam.close()  # left by an interrupt that fell between two guarded calls
    plugins = plugins_of(trainer)
    if len(set(map(id, plugins))) < len(plugins):
        raise UsageError("The same plugin object was added to the trainer twice. Add it once.")
    Seam(trainer).open(plugins, [_binding(p).kept for p in plugins], resumed_checkpoint(trainer))


def begin_push(plugin: Hooks) -> None:
    """A push may come long after `train()`, when the seam is closed."""
    if (trainer := _calling_trainer(plugin)) is not None:
        hub.begin_push(trainer)


@dataclass
class _ResumeCheck:
    """Wraps the next `train()`, which would trip over an incomplete checkpoint before any callback hears of it."""

    trainer: Trainer
    patches: Patches

    def __call__(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        checkpoint = kwargs.get("resume_from_checkpoint", args[0] if args else None)
        if checkpoint is True:
            checkpoint = next(iter(list_checkpoints(Path(self.trainer.args.output_dir))), None)
        if isinstance(checkpoint, str | Path) and plugins_of(self.trainer):
            require_complete(Path(checkpoint))
        self.patches.close()
        return train(*args, **kwargs)


def _binding(plugin: Hooks) -> _Binding:
    if id(plugin) not in _bindings:
        _bindings[id(plugin)] = _Binding()
        weakref.finalize(plugin, _bindings.pop, id(plugin))
    return _bindings[id(plugin)]


def _lists(trainer: Trainer, plugin: Hooks) -> bool:
    return hasattr(trainer, "callback_handler") and any(listed is plugin for listed in plugins_of(trainer))


def _calling_trainer(plugin: Hooks) -> Trainer | None:
    """Callbacks are not handed their trainer, so look among the callers for the one that lists this plugin."""
    return next((frame["self"] for frame in trainer_frames() if _lists(frame["self"], plugin)), None)
