"""GPT-2 with a second vocabulary, for the values of measurements."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from hfplugins.compat import CACHE  # `cache`, or `past_key_values` in older transformers

from .timelines import DECILES


class TimelineModel(GPT2LMHeadModel):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.value_embedding = nn.Embedding(1 + DECILES, config.n_embd)
        self.merge = nn.Linear(2 * config.n_embd, config.n_embd)
        self.value_predictor = nn.Linear(2 * config.n_embd, DECILES)
        self.post_init()

    def forward(self, input_ids: Tensor, values: Tensor, value_indicators: Tensor, **kwargs: Any) -> Any:
        tokens = self.transformer.wte(input_ids)
        merged = self.merge(torch.cat([tokens, self.value_embedding(values)], dim=-1))
        return super().forward(inputs_embeds=merged.where(value_indicators[..., None], tokens), **kwargs)

    def value_logits(self, hidden_before: Tensor, tokens: Tensor) -> Tensor:
        """Over the deciles, for a measurement whose code has just been chosen."""
        return self.value_predictor(torch.cat([hidden_before, self.transformer.wte(tokens)], dim=-1))

    def pretraining_loss(self, tokens: Tensor, values: Tensor) -> Tensor:
        labels = tokens.masked_fill(tokens == self.config.pad_token_id, -100)
        real = {"attention_mask": labels >= 0, "labels": labels}
        output = self(tokens, values, values > 0, **real, output_hidden_states=True)
        logits = self.value_logits(output.hidden_states[-1][:, :-1], tokens[:, 1:])
        return output.loss + nn.functional.cross_entropy(logits.mT, values[:, 1:] - 1, ignore_index=-1)

    @torch.no_grad()
    def sample(self, prompts: Tensor, is_measurement: Tensor, length: int) -> tuple[list[Tensor], list[Tensor]]:
        """Token and value ids of whole timelines, each up to its end token."""
        tokens, values, cache, new = prompts, torch.zeros_like(prompts), None, prompts.size(1)
        while tokens.size(1) < length:
            last = tokens[:, -new:], values[:, -new:], values[:, -new:] > 0
            output = self(*last, **{CACHE: cache}, use_cache=True, output_hidden_states=True)
            token = output.logits[:, -1].softmax(-1).multinomial(1)
            decile = self.value_logits(output.hidden_states[-1][:, -1], token[:, 0]).softmax(-1).multinomial(1)
            tokens = torch.cat([tokens, token], dim=1)
            values = torch.cat([values, (1 + decile) * is_measurement[token]], dim=1)
            cache, new = output[CACHE], 1
        is_end = tokens == self.config.eos_token_id
        kept = is_end.cumsum(1) - is_end.long() == 0
        ends = kept.sum(1).tolist()
        return list(tokens[kept].split(ends)), list(values[kept].split(ends))
