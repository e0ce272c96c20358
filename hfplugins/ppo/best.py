"""Keeping the weights that earned a record mean score, on disk or on the Hub."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ..distributed import ranks
from ..errors import UsageError

if TYPE_CHECKING:
    from .trainer import PPOTrainer


def keep_if_best(trainer: "PPOTrainer", score: float) -> None:
    """Call it before the update, since these are the weights that earned the score. The latest win a tie."""
    config, record = trainer.config, trainer._best_score
    if trainer.state.global_step % config.compare_steps or (record is not None and score < record):
        return
    if config.save_best and config.output_dir is not None:
        _replace(trainer, folder := Path(config.output_dir, "best"))
        trainer.state.best_model_checkpoint = str(folder)
    trainer._best_score = trainer.state.best_metric = score
    trainer.state.best_global_step = trainer.state.global_step
    if config.push_to_hub_if_best_kwargs:
        trainer.push_to_hub(**config.push_to_hub_if_best_kwargs)


def _replace(trainer: "PPOTrainer", folder: Path) -> None:
    """An interruption leaves a whole model in `best` or, between the last two lines, in `best.new`."""
    if any(ranks.gather(trainer._best_score is None and folder.exists())):
        raise UsageError(
            f"{folder} is an earlier run's, which the untrained model would replace. Resume that run, move the "
            "folder, or choose another `output_dir`."
        )
    trainer.save_pretrained(new := folder.with_suffix(".new"))
    if ranks.index() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        new.rename(folder)
