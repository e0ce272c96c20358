"""What the seam assumes of `transformers.Trainer`, checked against the release that is installed."""

import inspect
from collections.abc import Iterator
from typing import Any

import transformers

from ..errors import UsageError

# The methods that are wrapped or called, with the parameters that are passed to them by position.
_METHODS = {
    "_determine_best_metric": ("metrics", "trial"),
    "_evaluate": (),
    "_finalize_training": (),
    "_get_collator_with_removed_columns": ("data_collator",),
    "_get_num_items_in_batch": ("batch_samples", "device"),
    "_get_output_dir": ("trial",),
    "_inner_training_loop": (),
    "_load_best_model": (),
    "_maybe_log_save_evaluate": (),
    "_prepare_input": ("data",),
    "_prepare_inputs": ("inputs",),
    "_push_from_checkpoint": (),
    "_run_epoch": (),
    "_save_checkpoint": ("model", "trial"),
    "_save_rng_state": (),
    "compute_loss": ("model", "inputs", "return_outputs", "num_items_in_batch"),
    "get_batch_samples": ("epoch_iterator", "num_batches"),
    "push_to_hub": (),
    "training_step": (),
}
# What each must call, in this order. A wrapper that the loop went around would do nothing.
_CALLS = {
    "_inner_training_loop": ("on_train_begin", "_run_epoch", "_finalize_training"),
    "_run_epoch": ("get_batch_samples", "training_step", "on_step_end", "_maybe_log_save_evaluate"),
    "_maybe_log_save_evaluate": ("_evaluate", "_determine_best_metric", "_save_checkpoint"),
    "_save_checkpoint": ("_save_rng_state", "save_to_json", "_push_from_checkpoint", "rotate_checkpoints"),
    "_push_from_checkpoint": ("on_push_begin", "hf_api", "upload_folder"),
    "push_to_hub": ("on_push_begin", "hf_api", "upload_folder"),
    "_finalize_training": ("_load_best_model", "on_train_end"),
}
_ATTRIBUTES = ("loss_is_scaled_for_ga", "_created_lr_scheduler", "_loss_shifts_labels", "_train_batch_size")


def check_internals(trainer: Any) -> None:
    if surprises := list(_surprises(trainer)):
        raise UsageError(
            f"This hfplugins does not recognise the Trainer of transformers {transformers.__version__}: "
            f"{'; '.join(surprises)}. Upgrade hfplugins, or install transformers 5.27.1, which it was tested with."
        )


def _surprises(trainer: Any) -> Iterator[str]:
    yield from (f"it has no `{name}`" for name in _ATTRIBUTES if not hasattr(trainer, name))
    for name, expected in _METHODS.items():
        if not hasattr(transformers.Trainer, name):
            yield f"it has no `{name}`"
            continue
        method = inspect.unwrap(getattr(transformers.Trainer, name))
        if getattr(method, "__module__", None) == "transformers.trainer":  # else another library has patched it
            if tuple(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
                yield f"`{name}` does not begin with the parameters {', '.join(expected)}"
            calls = _CALLS.get(name, ())
            if tuple(used for used in method.__code__.co_names if used in calls) != calls:
                yield f"`{name}` does not call {', then '.join(calls)}"
