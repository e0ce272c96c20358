"""Axolotl's trainers."""

from typing import Any

from ...errors import UsageError
from .framework import ChatTemplate, Framework


class Axolotl(Framework):
    """The tokenizer has the config's template, but not a dataset's own, nor the config's `chat_template_kwargs`."""

    def check(self) -> None:
        if getattr(self.trainer.args, "orpo_alpha", None):
            raise self._unsupported("Axolotl", "supervised training and DPO")

    def chat_template(self, tokenizer: Any) -> ChatTemplate | None:
        from axolotl.integrations.base import PluginManager
        from axolotl.utils.chat_templates import get_chat_template_from_config

        config = getattr(self.trainer, "axolotl_cfg", None) or PluginManager.get_instance().cfg  # DPO's has none
        if config is None or config.tokenizer_use_mistral_common:
            return None
        chats = (each for each in config.datasets or () if "chat_template" in str(each.get("type")))
        templates = {get_chat_template_from_config(config, each, tokenizer) for each in chats}
        if len(templates) > 1:
            raise UsageError(
                "The `datasets` have different chat templates, and a plugin's rows can take only one. "
                "Set one `chat_template` for all of them."
            )
        if not (source := next(iter(templates), tokenizer.chat_template)):
            return None
        defaults = dict(config.chat_template_kwargs or {})

        def apply(messages: Any, chat_template: str | None = None, **options: Any) -> str:
            return tokenizer.apply_chat_template(messages, chat_template=chat_template or source, **defaults | options)

        return ChatTemplate(source, apply)
