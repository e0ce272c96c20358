"""Plugin state in the trainer's checkpoints: when it is written, and how it comes back."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from ..checkpoints.checkpoint import (
    PluginState,
    mark_complete,
    require_intact_model,
    was_completed,
    with_checksums,
    write_state,
)
from ..checkpoints.integrity import flush
from ..distributed import ranks
from ..distributed.layouts import Layout
from ..distributed.weights import Shards, mismatched_shards
from ..errors import UsageError
from ..isolation import Patches
from .callers import resumed_checkpoint
from .inputs import describe_inputs, require_same_inputs
from .limits import unrecognised


class Snapshots:
    """The snapshots and tables of one plugin. They outlast a `train()` call, but not their model."""

    def __init__(self) -> None:
        self.stored: dict[str, Shards] = {}
        self.tables: dict[str, Shards] = {}
        self._model: Callable[[], nn.Module | None] = lambda: None
        self._trainable: list[int] = []

    def follow(self, model: nn.Module, plugin: str) -> None:
        trainable = [i for i, parameter in enumerate(model.parameters()) if parameter.requires_grad]
        if self._model() is not model:
            self.clear()
        elif trainable != self._trainable and self.stored:
            ranks.report(f"{plugin}: other weights are trainable than in the last run, so it starts afresh from here.")
            self.stored.clear()
        stored = self.stored
        self._model, self._trainable = weakref.ref(model, lambda _: _release(stored)), trainable

    def clear(self) -> None:
        self.stored.clear()
        self.tables.clear()

    def load(self, tensors: dict[str, Shards], saved_under: str, layout: Layout, checkpoint: Path) -> None:
        if saved_under != layout.kind:
            raise UsageError(
                f"{checkpoint} was saved with {saved_under} weights and this run's are {layout.kind}. "
                "Resume under the same back end."
            )
        misfits = [name for shards in tensors.values() for name in mismatched_shards(shards, layout)]
        if misfit := ranks.first(next(iter(misfits), None)):
            raise UsageError(
                f"{checkpoint} holds plugin state for {misfit}, which this run does not train or has in another "
                "shape. Resume with the same model and the same trainable weights."
            )
        for kept, shards in tensors.items():
            self.stored[kept] = {n: shard.to(layout.weight(n).device, copy=True) for n, shard in shards.items()}


class Saver:
    """Writes a manifest with each checkpoint. `collect` gives the layout's kind and every plugin's state."""

    def __init__(
        self, trainer: Trainer, collect: Callable[[], tuple[str, dict[str, PluginState]]] = lambda: (Layout.kind, {})
    ) -> None:
        self._trainer = trainer
        self._collect = collect
        self._saved_step: int | None = None
        self._inputs: dict[str, Any] = {}
        self._unchecked: Path | None = None

    def install(self, patches: Patches, resumed: Path | None = None) -> None:
        """Refuses to go on from the `resumed` checkpoint with other data or another chat template."""
        trainer, args = self._trainer, self._trainer.args
        resumed = resumed or resumed_checkpoint(trainer)
        if resumed or ((args.save_strategy != "no" or args.enable_jit_checkpoint) and not args.save_only_model):
            self._inputs = describe_inputs(trainer)  # now, since a callback may change the rows later
        self._unchecked = resumed
        # After the plugins' own checks, which say more. With fewer rows there may be no epoch left.
        for name in ("_run_epoch", "_finalize_training") if resumed else ():
            patches.wrap(trainer, name, self._with_same_inputs)
        patches.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        patches.wrap(trainer, "_load_best_model", self._load_best_model)
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, JITCheckpointCallback) and callback.jit_manager:
                self._defer_signal_saves(patches, callback)

    def _with_same_inputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (resumed := self._unchecked) is not None:
            self._unchecked = None
            require_same_inputs(self._trainer, self._inputs, resumed)
        return original(*args, **kwargs)

    def _save_checkpoint(self, save: Callable[..., None], model: nn.Module, trial: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._saved_step = trainer.state.global_step
        checkpoint = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
        manifest: dict[str, Any] = {}
        if not trainer.args.save_only_model:
            layout, states = self._collect()
            manifest = write_state(checkpoint, states, layout, node_leader=trainer.args.should_save)
            manifest["inputs"] = ranks.gather(self._inputs)

        def last_file_of_each_rank(write: Callable[..., None], *args: Any) -> None:
            write(*args)
            ranks.barrier()
            if trainer.args.local_process_index == 0:  # each machine has buffers of its own
                flush(checkpoint, checkpoint.rglob("*"))
            manifest.update(with_checksums(checkpoint, manifest))

        def last_file_before_rotation(write: Callable[..., None], *args: Any) -> None:
            write(*args)
            if trainer.args.save_only_model:
                flush(checkpoint, checkpoint.rglob("*"))
            else:
                mark_complete(checkpoint, manifest)

        with Patches() as patches:
            patches.wrap(trainer, "_save_rng_state", last_file_of_each_rank)
            patches.wrap(trainer.state, "save_to_json", last_file_before_rotation)
            save(model, trial, **kwargs)
        if trainer.args.should_save and not (trainer.args.save_only_model or was_completed(checkpoint)):
            raise unrecognised("it saved a checkpoint without `save_to_json`, so the plugins' state is incomplete")
        ranks.barrier()

    def _load_best_model(self, load: Callable[[], None]) -> None:
        require_intact_model(Path(self._trainer.state.best_model_checkpoint))
        load()

    def _defer_signal_saves(self, patches: Patches, callback: JITCheckpointCallback) -> None:
        """The stock callback saves in the middle of a step, and on each rank when that rank hears the signal."""
        trainer, manager = self._trainer, callback.jit_manager

        def between_steps(finish_step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            finish_step(*args, **kwargs)
            if any(ranks.gather(manager.is_checkpoint_requested)):
                manager.is_checkpoint_requested = False
                if self._saved_step != trainer.state.global_step:
                    trainer._save_checkpoint(trainer.model_wrapped, None)
                trainer.control.should_training_stop = True

        for event in ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end"):
            patches.set(callback, event, lambda *args, **kwargs: None)
        patches.wrap(trainer, "_maybe_log_save_evaluate", between_steps)


def stop_at_max_steps(trainer: Trainer, patches: Patches) -> None:
    """Resumed from the checkpoint of its last step, the stock loop would take one more."""

    def if_steps_remain(run_epoch: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if trainer.state.global_step < trainer.state.max_steps:
            run_epoch(*args, **kwargs)
        else:
            trainer.control.should_training_stop = True

    patches.wrap(trainer, "_run_epoch", if_steps_remain)


def _release(stored: dict[str, Shards]) -> None:
    """Empty the shards themselves, since the plugin still refers to them."""
    while stored:
        stored.popitem()[1].clear()
