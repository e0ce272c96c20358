"""Axolotl's trainers."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from ...errors import UsageError
from ...lm.rows import Messages, content_text
from .framework import ChatTemplate, Framework, coded_template


class Axolotl(Framework):
    """The tokenizer has the config's template, but not a dataset's own, nor the config's `chat_template_kwargs`."""

    def chat_template(self, tokenizer: Any) -> ChatTemplate | None:
        """That of the datasets of chats, else the format of those of instructions, else the tokenizer's."""
        if (config := self._config()) is None or config.tokenizer_use_mistral_common:
            return None
        datasets = config.datasets or ()
        if source := _the_one(_jinja_of(each, config, tokenizer) for each in datasets):
            return _with_defaults(source, config, tokenizer)
        if formats := _the_one(_formats_of(each, config, tokenizer) for each in datasets):
            start = tokenizer.bos_token if tokenizer("?")["input_ids"][0] == tokenizer.bos_token_id else ""
            return coded_template(partial(_render_instructions, formats, start, tokenizer.eos_token))
        return _with_defaults(tokenizer.chat_template, config, tokenizer) if tokenizer.chat_template else None

    def length_limit(self) -> int | None:
        return super().length_limit() or getattr(self._config(), "sequence_len", None)

    def packs(self) -> bool:
        return bool(getattr(self.trainer.args, "sample_packing", False))

    def collates_plain_rows(self) -> bool:
        """Under packing it would join them into one text, since they have no positions."""
        return not self.packs()

    def counts_epochs(self) -> bool:
        """It turns `num_epochs` into `max_steps`."""
        return super().counts_epochs() if (config := self._config()) is None else not config.max_steps

    def places_itself_in_epochs(self) -> bool:
        return getattr(self.trainer.args, "balance_labels", False)

    def _config(self) -> Any:
        from axolotl.integrations.base import PluginManager

        return getattr(self.trainer, "axolotl_cfg", None) or PluginManager.get_instance().cfg  # DPO's has none


def _the_one(templates: Iterable[Any]) -> Any:
    if len(found := set(filter(None, templates))) > 1:
        raise UsageError(
            "The `datasets` have different templates, and a plugin's rows can take only one. "
            "Give them all one `type` and one `chat_template`."
        )
    return next(iter(found), None)


def _jinja_of(dataset: Any, config: Any, tokenizer: Any) -> str | None:
    from axolotl.utils.chat_templates import get_chat_template, get_chat_template_from_config

    kind = str(dataset.get("type")).partition(".")[0]
    if config.rl and kind in ("chatml", "llama3"):
        return get_chat_template(kind)
    return get_chat_template_from_config(config, dataset, tokenizer) if kind == "chat_template" else None


def _with_defaults(source: str, config: Any, tokenizer: Any) -> ChatTemplate:
    defaults = dict(config.chat_template_kwargs or {})

    def apply(messages: Any, chat_template: str | None = None, **options: Any) -> str:
        return tokenizer.apply_chat_template(messages, chat_template=chat_template or source, **defaults | options)

    return ChatTemplate(source, apply)


def _formats_of(dataset: Any, config: Any, tokenizer: Any) -> tuple[str, str, str] | None:
    """The default system prompt, its format, and the format of a request."""
    from axolotl.prompt_strategies import load
    from axolotl.prompters import AlpacaPrompter

    kind = dataset.get("type")
    if isinstance(kind, dict) and not config.rl:
        prompter, system = load("user_defined", tokenizer, config, dict(kind)).prompter, kind.get("system_prompt")
    elif str(kind).partition(":")[0] == "alpaca":
        prompter = AlpacaPrompter(kind.partition(":")[2])
        system = prompter.system_no_input_prompt
    else:
        return None
    return system or "", prompter.system_format or "", prompter.turn_no_input_format


def _render_instructions(formats: tuple[str, str, str], start: str, end: str, messages: Messages, **unread: Any) -> str:
    system, system_format, request_format = formats
    if messages[0]["role"] == "system":
        system, messages = content_text(messages[0]), messages[1:]
    parts = [start, system and system_format.format(system=system)]
    for message in messages:
        text, is_response = content_text(message), message["role"] == "assistant"
        parts.append(text + end if is_response else request_format.format(instruction=text))
    return "".join(parts)
