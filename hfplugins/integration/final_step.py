"""Which step's weights a model holds, after rollbacks and `load_best_model_at_end`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `hfplugins report` uses this file, and imports no torch
    from transformers import Trainer

RESTORED = "/restored_step"  # a plugin that rolls back logs `<plugin>/restored_step`: the step that it returned to


def step_of_weights(trainer: "Trainer") -> int:
    """After training, the step whose weights the trainer's model holds."""
    state = trainer.state
    loaded = state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
    return after_rollbacks(state.log_history, int(loaded.rpartition("-")[2]) if loaded else state.global_step)


def after_rollbacks(log_history: Sequence[Mapping[str, Any]], step: int) -> int:
    """The step whose weights a run held at the end of `step`, and so in that step's checkpoint."""
    for line in reversed(log_history):
        if line.get("step") == step:
            step = next((int(value) for key, value in line.items() if key.endswith(RESTORED)), step)
    return step
