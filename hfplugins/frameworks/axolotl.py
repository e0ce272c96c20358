"""Axolotl's `hfplugins:` key, which takes the entries of a recipe's `plugins:`. An entry point leads Axolotl here."""

from pathlib import Path
from typing import Any

import yaml
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from ..cli.recipe import Recipe, plugins_in
from ..cli.yaml_text import load_yaml


class Arguments(BaseModel):
    hfplugins: Any = None


class Plugins(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.Arguments"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> None:
        """Loads none. It is the first hook of a training run, where a mistake in an entry costs no time."""
        if cfg.hfplugins:
            from ..cli.equip import check_plugins

            check_plugins(_recipe(cfg))

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if cfg.hfplugins:
            from ..cli.equip import equip

            equip(trainer, _recipe(cfg))


def _recipe(cfg: Any) -> Recipe:
    """Axolotl has read the values as YAML 1.1 does, where `1e-4` is text. So they are written out and read again."""
    content = load_yaml(yaml.safe_dump({"hfplugins": cfg.to_dict()["hfplugins"]}), "`hfplugins`")
    return plugins_in(content, Path(cfg.axolotl_config_path or "config.yaml"), key="hfplugins")
