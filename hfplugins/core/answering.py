"""Greedy answers of a model that is being trained, on any back end and without a trace."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from . import ranks
from .engine import is_partitioned
from .errors import UsageError
from .isolation import Patches
from .measuring import aside
from .rows import Row
from .sequences import contiguous_head
from .system_prompt import find_system_prompt


class Answerer:
    """A prompt is a row with `text`, which is read as it is, or with `messages`, which go in the chat template."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        device: torch.device,
        batch_size: int,
        running: Callable[[], AbstractContextManager[object]],
        training_data: Any,
    ) -> None:
        """`running` gives the context of a forward pass outside the training loop."""
        self._model = model
        self._inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
        if self._inner is None or not self._inner.can_generate():
            kind = type(model if self._inner is None else self._inner).__name__
            raise UsageError(f"Probes need a model that generates text, and {kind} does not.")
        if not hasattr(tokenizer, "batch_decode"):
            raise UsageError("Probes are text, and the trainer has no tokenizer. Pass it as `processing_class`.")
        self._config = self._inner.config
        self._tokenizer, self._training_data = tokenizer, training_data
        self._device, self._batch_size, self._running = device, batch_size, running
        self._pad = next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template) and not self._config.is_encoder_decoder

    @cached_property
    def system_prompt(self) -> str | None:
        """The commonest one in the first training rows, unless the template would add it anyway."""
        found = find_system_prompt(self._training_data, self._tokenizer) if self.has_chat_template else None
        return ranks.gather(found)[0]

    def answer(self, prompts: Sequence[Row], max_new_tokens: int) -> list[str]:
        """The ranks share the batches, which do not depend on their number, and each gets all answers."""
        rows = [self._tokens(prompt, max_new_tokens) for prompt in prompts]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        found: dict[int, str] = {}
        with aside(self._model, seed=0), torch.no_grad(), self._running(), self._contiguous_head():
            for group, _ in ranks.dealt(ranks.groups(order, self._batch_size)):
                tokens = self._generate([torch.tensor(rows[index]) for index in group], max_new_tokens)
                found.update(zip(group, self._tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True))
        found = {index: text for own in ranks.gather(found) for index, text in own.items()}
        return [found[index].strip() for index in range(len(rows))]

    def _tokens(self, prompt: Row, max_new_tokens: int) -> list[int]:
        if "text" in prompt:
            tokens = self._tokenizer(prompt["text"])["input_ids"]
        else:
            options = {"add_generation_prompt": True, "return_dict": True, **prompt.get("chat_template_kwargs", {})}
            try:
                tokens = self._tokenizer.apply_chat_template(prompt["messages"], **options)["input_ids"]
            except Exception as error:  # a chat template may raise anything
                raise UsageError(f"The chat template refuses {prompt['messages']!r:.80}: {error}") from error
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if limit and len(tokens) + max_new_tokens > limit:
            raise UsageError(
                f"{prompt!r:.80} has {len(tokens)} tokens, which leaves no room for {max_new_tokens} more in the "
                f"model's {limit}. Shorten it, or lower `max_new_tokens`."
            )
        return tokens

    def _generate(self, rows: list[Tensor], max_new_tokens: int) -> Tensor:
        model, side = self._model, "right" if self._config.is_encoder_decoder else "left"
        sharded = is_partitioned(model) or any(isinstance(module, FSDPModule) for module in model.modules())
        tokens = pad_sequence(rows, True, self._pad, side).to(self._device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side).to(self._device)
        with Patches() as patches:
            generate = model.generate
            if isinstance(model, FSDPModule) and model is not self._inner:
                # An adapter's `generate` goes around the call in which FSDP gathers the outermost weights.
                patches.set(model, "forward", generate)
                generate = model
            output = generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                use_cache=True,
                pad_token_id=self._pad,
                synced_gpus=sharded and ranks.count() > 1,
            )
        return output if self._config.is_encoder_decoder else output[:, tokens.size(1) :]

    def _contiguous_head(self) -> AbstractContextManager[object]:
        inner: Any = self._inner
        return nullcontext() if inner.get_output_embeddings() is None else contiguous_head(inner)
