"""All that differs between the supported releases of transformers, TRL, PEFT and datasets."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any

import datasets
import pyarrow as pa

from .versions import NEEDS, is_at_least, require

# A model's argument and output. An older model takes `cache=` among its other keywords, and ignores it.
CACHE = "cache" if is_at_least("transformers", "5.24") else "past_key_values"


@dataclass
class _JsonText:
    """As much of `datasets.Json` as reading needs: a string in the table, and any value in a row."""

    decode: bool = True
    _type: str = field(default="JsonText", init=False, repr=False)

    def __call__(self) -> pa.DataType:
        return pa.string()

    def decode_example(self, text: str | None, token_per_repo_id: Any = None) -> Any:
        return None if text is None else json.loads(text)


Json: Any = getattr(datasets, "Json", _JsonText)
if Json is _JsonText:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'register_feature' is experimental")
        datasets.features.features.register_feature(_JsonText, "JsonText")


def dpo_trainer_class() -> Any:
    """`trl.DPOTrainer`, or a class that says why there is none. That of TRL 0.24 fails to import on transformers 5."""
    try:
        from trl import DPOTrainer
    except RuntimeError:
        if is_at_least("trl", NEEDS["VaccineDPOTrainer"]["trl"]):
            raise
        return _MissingDPOTrainer
    return DPOTrainer


class _MissingDPOTrainer:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        require("VaccineDPOTrainer")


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
