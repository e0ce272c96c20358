"""All that differs between the supported releases of transformers, TRL, PEFT and datasets."""

from typing import Any


def shifts_labels(trainer: Any) -> bool:
    """Whether each position predicts the next label, as in a causal model. transformers 5.6 does not say."""
    if hasattr(trainer, "_loss_shifts_labels"):
        return trainer._loss_shifts_labels
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    model = trainer.accelerator.unwrap_model(trainer.model)
    is_causal = LOSS_MAPPING.get(getattr(model, "loss_type", None)) is ForCausalLMLoss
    return is_causal and not model.config.is_encoder_decoder


def loss_is_accumulated(trainer: Any, num_items_in_batch: Any) -> bool:
    """Whether `compute_loss` has divided by the whole step, so that `training_step` does not."""
    from transformers import Trainer

    if hasattr(Trainer, "loss_is_scaled_for_ga") and trainer.loss_is_scaled_for_ga is not None:
        return trainer.loss_is_scaled_for_ga
    counted = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return counted or trainer.compute_loss_func is not None
