"""The model that writes instructions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..lm.generation import close_reasoning
from ..lm.reasoning import ReplyReader
from ..lm.tokenization import generation_prompt
from ..ppo import PPOTrainer
from .config import StablePromptConfig
from .judge import filled
from .tasks import Row


@dataclass(frozen=True)
class Draft:
    query: list[int]
    response: Tensor
    text: str


class Agent:
    def __init__(self, ppo: PPOTrainer, config: StablePromptConfig) -> None:
        self._ppo = ppo
        self._config = config

    def query(self, rows: Sequence[Row]) -> list[int]:
        """The meta-prompt for these demonstrations, or with `per_input` for this one row."""
        config, tokenizer = self._config, self._ppo.tokenizer
        if config.per_input:
            text = filled(config._meta_prompt(), prompt=config.seed_prompts[0], input=rows[0].input)
        else:
            examples = "\n\n".join(f"Input: {row.input}\nOutput: {row.answers[0]}" for row in rows)
            text = filled(config._meta_prompt(), examples=examples)
        if not tokenizer.chat_template:
            return tokenizer(f"{text}\n{config.assistant_prefix}", verbose=False)["input_ids"]
        chat = generation_prompt(tokenizer, [{"role": "user", "content": text}])
        chat += close_reasoning(tokenizer, chat)
        return tokenizer(chat + config.assistant_prefix, add_special_tokens=False, verbose=False)["input_ids"]

    def check(self, rows: Sequence[Row]) -> None:
        """That the longest query leaves room for a prompt."""
        config, limit = self._config, self._ppo.max_length
        longest = sorted(rows, key=lambda row: -len(self._ppo.tokenizer.tokenize(row.input + row.answers[0])))
        length = len(self.query(longest[: config.num_demonstrations]))
        if length + config.max_prompt_tokens > limit:
            raise UsageError(
                f"With the longest rows, the agent's query has {length} tokens. With `max_prompt_tokens`, that exceeds "
                f"its {limit} positions. Lower that or `num_demonstrations`, or drop the longest rows."
            )

    def write(self, queries: Sequence[list[int]], *, greedy: bool = False) -> list[Draft]:
        ppo, config = self._ppo, self._config
        options: dict[str, Any] = {"do_sample": True, "max_new_tokens": config.max_prompt_tokens}
        if greedy:  # these are not trained on, so PPO's warning about the sampling does not apply
            options["logits_processor"] = [lambda _, scores: scores.where(scores == scores.amax(1, True), -1e30)]
        size = max(config.prompts_per_step, config._model_batch_size() if greedy else 1)
        responses = ppo.generate(list(map(torch.tensor, queries)), batch_size=size, return_prompt=False, **options)
        return list(map(Draft, queries, responses, map(self._text, responses)))

    def _text(self, response: Tensor) -> str:
        """Reasoning is no part of a prompt."""
        reader = ReplyReader(self._ppo.tokenizer)
        for token in response.tolist():
            reader.read(token)
        return (reader.reply(len(response)).answer or "").strip()
