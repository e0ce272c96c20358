"""The adapter on disk, and the check that a run resumes with the demonstrations that it began with."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ..checkpoints import checkpoint
from ..distributed import ranks
from ..distributed.parameters import gathered, local_weight
from ..errors import NonFiniteError, UsageError, check_format_version
from ..isolation import Patches
from ..plugin import Plugin
from .frozen import FrozenModel
from .model import TunedModel
from .task import Context

FORMAT_VERSION = 1
RECORD = "context_tuning.json"
BASE = "base"


class ContextPlugin(Plugin):
    """Refuses a checkpoint of another context. Being a plugin, it also has each checkpoint marked as complete."""

    def __init__(self, context: Context, *setting: Any) -> None:
        self.context, self._setting = context, setting

    @property
    def _digest(self) -> str:
        return hashlib.sha256(repr((self.context.tokens, self.context.pairs, self._setting)).encode()).hexdigest()

    def state_dict(self) -> dict[str, Any]:
        return {"sha256": self._digest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sha256"] != self._digest:
            raise UsageError(
                "The checkpoint is of other demonstrations, or of another order, format, variant or adapter."
            )


def save(
    folder: Path, tuned: TunedModel, tokenizer: Any, record: dict[str, Any], base: FrozenModel | None, *, writes: bool
) -> None:
    """Write the adapter. What the name of `base` does not load goes into a subfolder, which becomes its base model."""
    if not all(ranks.gather(all(bool(local_weight(p).isfinite().all()) for p in tuned.prompt_encoder.parameters()))):
        raise NonFiniteError("The tuned context is not finite, so it is not saved. Lower `learning_rate`.")
    with Patches() as patches:
        if base is not None and base.needs_saving:
            base.save(folder / BASE)
            record = record | {"base": BASE}
            patches.set(tuned.active_peft_config, "base_model_name_or_path", str((folder / BASE).resolve()))
        with gathered(tuned.prompt_encoder.parameters()):
            if writes:
                # PEFT would run the encoder, which under ZeRO-3 waits for the other ranks.
                weights = tuned.prompt_encoder[tuned.active_adapter].embedding.weight.detach().float().cpu()
                patches.set(tuned, "get_prompt_embedding_to_save", lambda name: weights)
                tuned.save_pretrained(str(folder), save_embedding_layers=False)
    if writes:
        tokenizer.save_pretrained(folder)
        checkpoint.write_json(folder / RECORD, {"format_version": FORMAT_VERSION, **record})
    ranks.barrier()


def read_record(folder: Path) -> dict[str, Any] | None:
    """A folder's `context_tuning.json`, or None if it cannot be read. A damaged checkpoint is reported as it loads."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    check_format_version(folder / RECORD, record["format_version"], FORMAT_VERSION)
    return record


def newest_record(output_dir: Path) -> dict[str, Any] | None:
    """The record of the run in this folder: that of its newest checkpoint, or else of its result."""
    return next(filter(None, map(read_record, [*checkpoint.list_checkpoints(output_dir), output_dir])), None)
