"""ms-swift's trainers."""

import copy
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ...distributed import ranks
from ...isolation import Patches
from ...lm.rows import Messages, content_text
from ..limits import check_parallelism
from .framework import ChatTemplate, Framework, coded_template


class Swift(Framework):
    """Its `template` encodes each training row as it is drawn."""

    def check(self) -> None:
        template = self.trainer.template
        if template.mode != "train" or template.task_type != "causal_lm":
            raise self._unsupported("ms-swift", "commands `sft` and `pt` on a causal language model")
        check_parallelism(template.sequence_parallel_size)

    def chat_template(self, tokenizer: Any) -> ChatTemplate | None:
        template = self.trainer.template
        if not template.use_chat_template:  # pre-training
            return None
        meta = template.template_meta
        return coded_template(partial(_render, template, tokenizer), "<think>" * meta.is_thinking)

    def length_limit(self) -> int | None:
        return self.trainer.template.max_length

    def packs(self) -> bool:
        return self.trainer.template.packing

    def stored_rows(self) -> Any:
        rows = self.trainer.train_dataset
        while hasattr(rows, "dataset"):  # which is packed, and encoded, around them
            rows = rows.dataset
        return rows

    def mute_metrics(self, patches: Patches) -> None:
        metrics = self.trainer.custom_metrics
        patches.set(
            self.trainer, "custom_metrics", {mode: defaultdict(metrics[mode].default_factory) for mode in metrics}
        )

    def keep_all_logits(self, patches: Patches) -> None:
        patches.set(self.trainer.args, "use_logits_to_keep", False)

    def generating(self) -> AbstractContextManager[object]:
        return self.trainer.template.generate_context()

    def keep_final_weights(self) -> None:
        """It saves nothing after its last checkpoint."""
        folder = self.trainer.args.output_dir
        self.trainer.save_model(folder, _internal_call=True)  # which does not push
        self.trainer.state.last_model_checkpoint = folder
        ranks.report(f"The final weights are in {folder} itself. A plugin may have changed them since its checkpoints.")


def _render(
    template: Any,
    tokenizer: Any,
    messages: Messages,
    *,
    tools: list[Any] | None = None,
    enable_thinking: bool | None = None,
    **unread: Any,
) -> str:
    template = copy.copy(template)
    template.max_length = None
    template.set_mode("train" if messages[-1]["role"] == "assistant" else "transformers")
    row: dict[str, Any] = {"messages": list(map(_message, messages)), "tools": tools}
    if enable_thinking is not None:
        row["chat_template_kwargs"] = {"enable_thinking": enable_thinking}
    return tokenizer.decode(template.encode(row)["input_ids"], clean_up_tokenization_spaces=False)


def _message(message: Any) -> dict[str, Any]:
    content = content_text(message)
    if reasoning := message.get("reasoning_content"):
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
    return {"role": message["role"], "content": content, **calls}
