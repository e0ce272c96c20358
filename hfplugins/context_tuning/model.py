"""The tuned context as a PEFT model: a prefix for CT-KV, and a soft prompt for CT-Prompt."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from peft import PeftModelForCausalLM, PrefixTuningConfig, PromptTuningConfig
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..distributed import ranks
from ..distributed.parameters import is_partition
from ..distributed.passes import gathered_per_module
from ..errors import UsageError
from ..lm import prefix_cache
from ..lm.last_layer import last_layer_at
from ..lm.logprobs import Pair
from ..lm.prefix_cache import Prefix
from ..versions import require
from .frozen import refusal
from .task import Context


class TunedModel(PeftModelForCausalLM):
    """PEFT's model, which can also hide parts of its context from each of several packed pairs."""

    def forward(self, *args: Any, pairs: Sequence[Pair] = (), kept: Tensor | None = None, **kwargs: Any) -> Any:
        """With `pairs`, the loss of each token that follows. `kept` is [pair, position of the context]."""
        if not pairs:
            return super().forward(*args, **kwargs)
        if kept is not None and self._is_prompt():
            return prefix_cache.token_losses(self._logits_by_rows(pairs, kept), pairs)
        return prefix_cache.token_losses(prefix_cache.logits_after(self.base_model, self.prefix(), pairs, kept), pairs)

    def train(self, mode: bool = True) -> Self:
        """The language model stays in eval mode: its dropout is off, and no checkpointed layer drops the cache."""
        super().train(mode)
        self.base_model.eval()
        return self

    def prefix(self) -> Prefix:
        """The tuned context as a cache."""
        if self._is_prompt():
            return prefix_cache.prefix_of(self.base_model, self._weights())
        config = self.active_peft_config
        states = self._weights().view(
            1, config.num_virtual_tokens, 2 * config.num_layers, config.num_attention_heads, -1
        )
        halves = [half.transpose(1, 2) for half in states.unbind(2)]  # so backward stacks them as the weights lie
        return list(zip(halves[::2], halves[1::2], strict=True))

    def _is_prompt(self) -> bool:
        return isinstance(self.active_peft_config, PromptTuningConfig)

    def _weights(self) -> Tensor:
        """The adapter's weights. Reading them through their module copies them, but makes ZeRO-3 gather them."""
        encoder = self.prompt_encoder[self.active_adapter]
        if is_partition(weights := encoder.embedding.weight):
            weights = encoder(self.prompt_tokens[self.active_adapter].to(self.base_model.device))
        return weights.to(self.base_model.dtype)

    def _logits_by_rows(self, pairs: Sequence[Pair], kept: Tensor) -> Tensor:
        """A hidden embedding is hidden from the rest of the context too, so every pair computes its own."""
        model = self.base_model
        rows = [torch.tensor(read + continuation[:-1], device=model.device) for read, continuation in pairs]
        tokens = pad_sequence(rows, batch_first=True)
        embeddings = torch.cat([self._weights().expand(len(pairs), -1, -1), model.get_input_embeddings()(tokens)], 1)
        first = min(len(read) for read, _ in pairs) - 1
        width, start = embeddings.size(1), kept.size(1) - 1
        slots = [row * width + start + len(a) + i for row, (a, b) in enumerate(pairs) for i in range(len(b))]
        with last_layer_at(model, torch.tensor(slots, device=model.device)):
            logits = model(
                inputs_embeds=embeddings,
                position_ids=torch.arange(width, device=model.device)[None],
                attention_mask=torch.cat([kept.to(model.device), torch.ones_like(tokens, dtype=torch.bool)], 1),
                logits_to_keep=tokens.size(1) - first,
                use_cache=False,
            ).logits[:, first - tokens.size(1) :]
        return torch.cat([own[len(a) - 1 - first :][: len(b)] for own, (a, b) in zip(logits, pairs, strict=True)])


@torch.no_grad()
def init_tuned_model(model: Any, context: Context, variant: str) -> TunedModel:
    """A model that equals in-context learning. That is measured, so that no architecture goes wrong in silence."""
    if (window := prefix_cache.sliding_window(model)) and len(context.tokens) >= window:
        ranks.report(
            f"The context has {len(context.tokens)} tokens, and the model's sliding-window layers see the last "
            f"{window} positions. Earlier demonstrations reach a query through other layers, or not at all."
        )
    try:
        with gathered_per_module(model):
            tuned = _with_adapter(model, prefix_cache.embed(model, context.tokens), variant)
            _require_icl(tuned, context)
    except (UsageError, torch.OutOfMemoryError):
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(model, f"it does not run on a cache with a mask of ours ({error}).") from error
    return tuned


def _with_adapter(model: Any, embeddings: Tensor, variant: str) -> TunedModel:
    """The model under a PEFT adapter whose weights are these embeddings, or their cache."""
    common = {"task_type": "CAUSAL_LM", "num_virtual_tokens": len(embeddings)}
    common["base_model_name_or_path"] = model.name_or_path or None
    if variant == "prompt":
        weights, config = embeddings, PromptTuningConfig(**common, token_dim=embeddings.size(1))
    else:
        if any(family in model.config.model_type for family in ("gemma2", "gemma3_text")):
            require("Context Tuning of Gemma's cache")
        halves = [half[0] for layer in prefix_cache.prefix_of(model, embeddings) for half in layer]
        if len({half.shape for half in halves}) != 1:
            raise refusal(model, 'PEFT cannot hold its cache, whose shapes differ or are none. Try `variant="prompt"`.')
        heads, _, size = halves[0].shape
        weights = torch.stack([half.to(model.device) for half in halves]).permute(2, 0, 1, 3).flatten(1)
        shapes = {"num_layers": len(halves) // 2, "num_attention_heads": heads, "token_dim": heads * size}
        config = PrefixTuningConfig(**common, **shapes)
    with torch.random.fork_rng(devices=[]):
        tuned = TunedModel(model, config)
    tuned.prompt_encoder[tuned.active_adapter].to(model.device).float().embedding.weight.copy_(weights)
    return tuned.eval()


def _require_icl(tuned: TunedModel, context: Context) -> None:
    """Compare plain ICL with a packed pair, and with PEFT's own forward, which is how the saved adapter runs."""
    model, tokens = tuned.base_model, [token for part in context.pairs[-1] for token in part]
    read, continuation = tokens[:1], tokens[1:]  # the first tokens lean on the context the most
    query, count = torch.tensor([read + continuation[:-1]], device=model.device), len(continuation)
    whole = torch.cat([torch.tensor([context.tokens], device=model.device), query], 1)
    expected = model(input_ids=whole, use_cache=False, logits_to_keep=count).logits[0, -count:].float()
    kept = torch.ones(2, len(context.tokens), dtype=torch.bool)
    ways = {
        "a packed row": prefix_cache.logits_after(
            model, tuned.prefix(), [context.pairs[0], (read, continuation)], kept
        ),
        "PEFT": tuned(input_ids=query, attention_mask=torch.ones_like(query), logits_to_keep=count).logits[0],
    }
    spread = (expected - expected.mean(-1, keepdim=True)).norm()
    tolerance = 5e-3 if model.dtype == torch.float32 else 0.25
    for way, logits in ways.items():
        if not _gap(logits[-count:], expected) <= tolerance * spread:
            raise refusal(model, f"its logits from {way} are not those of in-context learning.")


def _gap(logits: Tensor, expected: Tensor) -> Tensor:
    """A shift of all logits changes no probability, and rounding makes large ones in GPT-2."""
    difference = logits.float() - expected
    return (difference - difference.mean(-1, keepdim=True)).norm()
