"""What leaves the trainer besides weights: lines for the trackers, and the model card."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from .. import __version__
from ..distributed import ranks
from ..errors import UsageError
from .config import PPOConfig
from .events import plain_settings
from .statistics import spread

_CARD = """\
---
tags: [hfplugins, ppo, reinforcement-learning]
---

# {name}

A language model with a value head, tuned by PPO with hfplugins {version}.

```python
from hfplugins.ppo import {cls}

model = {cls}.from_pretrained(path)  # this folder or repository
```

transformers' own `{auto_class}` loads it too, without the value head.
"""


def start_trackers(accelerator: Accelerator, config: PPOConfig) -> None:
    settings = plain_settings(config)
    settings = {"trl_ppo_trainer_config": settings} if config.log_with == "wandb" else settings
    accelerator.init_trackers(config.tracker_project_name, settings, config.tracker_kwargs)


def reward_logs(config: PPOConfig, batch: Mapping[str, Any], rewards: Any, columns: Iterable[str]) -> dict[str, Any]:
    """The raw rewards of all ranks and, for wandb, a table of the samples."""
    pooled = torch.tensor([score for own in ranks.gather([float(reward) for reward in rewards]) for score in own])
    logs = {
        "env/reward_mean": float(pooled.mean()),
        "env/reward_std": spread(pooled),
        "env/reward_dist": pooled.numpy(),
    }
    if config.log_with == "wandb":
        import wandb

        columns = list(columns)
        if absent := [column for column in columns if column not in batch]:
            raise UsageError(f"`columns_to_log` names {absent}, and the batch has {list(batch)}.")
        samples = [row for own in ranks.gather(list(zip(*map(batch.get, columns), strict=True))) for row in own]
        rows = [[*sample, reward] for sample, reward in zip(samples, pooled.tolist(), strict=True)]
        logs["game_log"] = wandb.Table(columns=[*columns, "reward"], rows=rows)
    return logs


def write_card(folder: Path, model: Any) -> None:
    classes = {"cls": type(model).__name__, "auto_class": model._loader.__name__}
    card = _CARD.format(name=folder.resolve().name, version=__version__, **classes)
    (folder / "README.md").write_text(card, encoding="utf-8")
