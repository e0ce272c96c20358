"""LLaMA-Factory's trainers."""

import copy
import json
from functools import partial
from itertools import groupby
from typing import Any

from ...lm.rows import Messages, content_text
from .framework import ChatTemplate, Framework, coded_template

_ROLES = {"user": "user", "tool": "observation", "assistant": "assistant"}


class LlamaFactory(Framework):
    """Its `template` encodes the training rows, and leaves the tokenizer's own as it was."""

    def check(self) -> None:
        if self.trainer.finetuning_args.stage not in ("sft", "pt"):
            raise self._unsupported("LLaMA-Factory", "stages `sft` and `pt`")

    def chat_template(self, tokenizer: Any) -> ChatTemplate | None:
        from llamafactory.data.template import ReasoningTemplate

        if (template := getattr(self.trainer.data_collator, "template", None)) is None:  # pre-training
            return None
        thinking = template.thought_words[0].strip() if isinstance(template, ReasoningTemplate) else ""
        return coded_template(partial(_render, template, tokenizer), thinking)

    def length_limit(self) -> int | None:
        return self.trainer.args.generation_max_length  # `cutoff_len` by default, which the trainer keeps nowhere else

    def collates_plain_rows(self) -> bool:
        return False

    def packs(self) -> bool:
        """Only packed rows bring their own positions."""
        return "position_ids" in (getattr(self.trainer.train_dataset, "column_names", None) or ())


def _render(
    template: Any,
    tokenizer: Any,
    messages: Messages,
    *,
    tools: list[Any] | None = None,
    enable_thinking: bool | None = None,
    **unread: Any,
) -> str:
    if enable_thinking is not None:
        template = copy.copy(template)
        template.enable_thinking = enable_thinking
    system = content_text(messages[0]) if messages[0]["role"] == "system" else None
    turns = _turns(messages[system is not None :], template.thought_words)
    is_prompt = len(turns) % 2
    if is_prompt:
        turns.append({"role": "assistant", "content": ""})
    functions = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False) if tools else None
    parts = [part for pair in template.encode_multiturn(tokenizer, turns, system, functions) for part in pair]
    if is_prompt:
        parts.pop()
    elif template.efficient_eos:
        parts.append([tokenizer.eos_token_id])
    return tokenizer.decode([token for part in parts for token in part], clean_up_tokenization_spaces=False)


def _turns(messages: Messages, thought_words: tuple[str, str]) -> list[dict[str, str]]:
    """Requests and responses in turn, as its datasets have them."""
    turns: list[dict[str, str]] = []
    for role, own in groupby(messages, lambda message: message["role"]):
        group = list(own)
        if role not in _ROLES or (len(group) > 1 and role != "tool") or (role == "assistant") != len(turns) % 2:
            raise ValueError("LLaMA-Factory takes one system message, and then requests and responses in turn")
        content = "\n".join(map(content_text, group))
        if reasoning := group[0].get("reasoning_content"):
            content = reasoning.join(thought_words) + content
        if calls := group[0].get("tool_calls"):
            role, content = "function", content + json.dumps([call["function"] for call in calls], ensure_ascii=False)
        turns.append({"role": _ROLES.get(role, role), "content": content})
    return turns
