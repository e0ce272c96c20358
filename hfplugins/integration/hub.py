"""What a trainer's pushes leave out: users' texts, secrets, and weights that a plugin has not cleared."""

import glob
from collections.abc import Callable, Collection
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers.trainer
from transformers import Trainer, TrainerCallback

from ..compat import hub_entry
from ..distributed import ranks
from ..isolation import Patches
from .callers import locals_with, trainer_frames
from .final_step import step_of_weights
from .hooks import overrides, plugins_of
from .limits import unrecognised

# Files of an output folder that hold probes, answers or rows. The last two hold all arguments, such as prompts.
_PRIVATE = (
    "guard.json",
    "watch*.json",
    "*compare.json",
    "*answers/*.jsonl",
    "*-replay.json",
    "*-conflicts.json",
    "*-prompts.safetensors",
    "hfplugins-run.json",
    "predictions.json",
    "audit.json",
    "failures.jsonl",
    "pairs/*",
    "*.partial",
    "training_args.bin",
    "events.out.tfevents.*",
)
_PAGE = b'name="generator" content="hfplugins '  # in the head of a page of ours, which may have any name


def protect_pushes(trainer: Trainer) -> None:
    """For a trainer that may have no plugin. Plugins do this themselves."""
    if not any(isinstance(callback, _PushFilter) for callback in trainer.callback_handler.callbacks):
        trainer.callback_handler.callbacks.insert(0, _PushFilter())


def begin_push(trainer: Trainer) -> None:
    """Filter the uploads of the push that has just begun. If a plugin objects, there are none."""
    if not trainer.is_world_process_zero():
        return
    if not hasattr(transformers.trainer, hub_entry()):
        raise unrecognised("it pushes without `hf_api`, so private files could not be left out")
    if isinstance(pending := vars(transformers.trainer)[hub_entry()], _FilteringApi):
        pending.close()
    of_checkpoint = locals_with(trainer, "checkpoint_folder") is not None
    uploads = 2 if of_checkpoint and trainer.args.hub_strategy in ("checkpoint", "all_checkpoints") else 1
    private = [*_PRIVATE, *(name for plugin in plugins_of(trainer) for name in plugin.private_files)]
    folder = Path(trainer.args.output_dir)
    private += [glob.escape(page.name) for page in folder.rglob("*.htm*") if _PAGE in page.read_bytes()[:500]]
    _FilteringApi(uploads, private, _objection(trainer))
    if not of_checkpoint and "create_model_card" not in vars(trainer):  # every plugin hears of the push
        _correct_the_card(trainer)


def hold_pushes(trainer: Trainer, patches: Patches) -> None:
    """While a plugin objects, no checkpoint is pushed. The final weights go in their place."""
    held = False

    def push_checkpoint(push: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal held
        if (reason := _objection(trainer)) is None or trainer.args.hub_strategy == "end":
            push(*args, **kwargs)
        elif not held:
            held = True
            ranks.report(f"Checkpoints stay off the Hub, since {reason}. Only the final weights can be pushed.")

    def finalize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if held:
            trainer.push_to_hub()
        return output

    patches.wrap(trainer, "_push_from_checkpoint", push_checkpoint)
    patches.wrap(trainer, "_finalize_training", finalize)


def _correct_the_card(trainer: Trainer) -> None:
    """The model card gives the last evaluation as the model's. That may be of weights that were replaced since."""
    history, patches = trainer.state.log_history, Patches()
    since_training = list(takewhile(lambda line: "train_runtime" not in line, reversed(history)))
    if any("eval_loss" in line for line in since_training):
        return
    is_adjusted = any(overrides(type(plugin), "adjust_final_weights") for plugin in plugins_of(trainer))
    step = None if is_adjusted else step_of_weights(trainer)
    own = [line for line in history if "eval_loss" in line and line["step"] == step]
    corrected = history + own[-1:] if own else [line for line in history if "eval_loss" not in line]

    def create(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with patches:
            patches.set(trainer.state, "log_history", corrected)
            original(*args, **kwargs)

    patches.wrap(trainer, "create_model_card", create)


def _objection(trainer: Trainer) -> str | None:
    return next(filter(None, (plugin.objection_to_push() for plugin in plugins_of(trainer))), None)


class _PushFilter(TrainerCallback):
    def on_push_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        begin_push(next(trainer_frames())["self"])


class _FilteringApi:
    """The trainer's Hub client, for the `uploads` of one push.

    The trainer uploads its whole output folder, and has no setting or hook for what to leave out. So this takes the
    client's place in the trainer's module, and gives it back as the last upload is called.
    """

    def __init__(self, uploads: int, private: list[str], objection: str | None) -> None:
        self._uploads, self._private, self._objection = uploads, private, objection
        original = vars(transformers.trainer)[hub_entry()]
        self._client = original if hub_entry() == "hf_api" else lambda: SimpleNamespace(upload_folder=original)
        patches = Patches()
        patches.set(transformers.trainer, hub_entry(), self)
        self.close = patches.close

    def __call__(self, **upload: Any) -> Any:
        return self.upload_folder(**upload) if upload else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client(), name)

    def upload_folder(self, *, ignore_patterns: Collection[str] = (), **kwargs: Any) -> Any:
        self._uploads -= 1
        if not self._uploads:
            self.close()
        if self._objection is not None:
            ranks.report(f"Nothing is pushed, since {self._objection}.")
            return None
        private = [pattern for name in self._private for pattern in (name, f"*/{name}")]
        return self._client().upload_folder(ignore_patterns=[*ignore_patterns, *private], **kwargs)
