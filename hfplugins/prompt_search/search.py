"""One step of a search: the agent writes prompts, and the target's outcomes become their rewards."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..distributed import ranks
from ..errors import UsageError
from ..isolation import derive_seed, seeded_rng
from ..lm.chat_template import generation_prompt
from ..lm.generation import close_reasoning
from ..lm.reasoning import ReplyReader
from ..lm.tokenization import Tokens, encode, encode_chat
from ..ppo import PPOTrainer
from .budget import Budget
from .config import MODEL_BATCH_SIZE, fill_template, meta_prompt
from .race import MIN_ANSWERED, Race
from .target import Outcome, Outcomes, Pair, Target
from .task import Example, Task

_PER_INPUT_WEIGHT = 10


@dataclass(frozen=True)
class Sample:
    """The agent's query and response, and the prompt that the target reads of it."""

    query: Tokens
    response: Tensor
    prompt: str


@dataclass(frozen=True)
class Rollout:
    """One rank's samples of one step."""

    samples: list[Sample]
    rewards: list[float | None]  # None for a prompt that has no score
    outcomes: list[Outcomes]  # of each sample


def answered(outcomes: Outcomes) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome is not None]


def comparable(table: Sequence[Outcomes]) -> list[list[Outcome]]:
    """Each prompt's answered outcomes. A prompt with far fewer answers than another has none."""
    found = list(map(answered, table))
    return [own if len(own) >= MIN_ANSWERED * max(map(len, found)) else [] for own in found]


def mean_score(outcomes: Outcomes) -> float:
    return fmean(outcome.score for outcome in answered(outcomes))


def rewriting_reward(outcome: Outcome) -> float:
    return _PER_INPUT_WEIGHT * outcome.score + outcome.log_probability


class Search:
    """The agent of `ppo`, writing one prompt for all of a task's inputs, or with `per_input` one for each."""

    def __init__(self, task: Task, target: Target, ppo: PPOTrainer, race: Race, budget: Budget) -> None:
        self.task, self.target, self.race, self.budget = task, target, race, budget
        self._config, self._ppo = task.config, ppo
        for name, examples in task.splits.items():
            if examples:
                target.check(name, examples)
        if long := [prompt for prompt in self._config.seed_prompts if target.truncate(prompt) != prompt]:
            raise UsageError(f"The seed prompt {long[0]!r:.60} and the longest row exceed the target's positions.")
        self._check_query_length(task.train + task.validation + task.test if self._config.per_input else task.train)

    def rollout(self, key: tuple[str, int], calls: float) -> Rollout:
        """Sample this rank's prompts, and reward them on training rows with at most so many calls."""
        config, rng = self._config, random.Random(derive_seed(self._config.seed, *key))
        if config.per_input:
            drawn = rng.choices(self.task.train, k=config.prompts_per_step * ranks.world_size())
            examples = ranks.split(drawn)
            samples = self._generate([self._query([example]) for example in examples])
            self.budget.spent += len(drawn)
            outcomes = self.target.score(list(zip([sample.prompt for sample in samples], examples, strict=True)))
            rewards = [rewriting_reward(each) if each else None for each in outcomes]
            return Rollout(samples, rewards, [[each] for each in outcomes])
        samples = self._sample(rng)
        prompts = [sample.prompt for sample in samples]
        self.race.run(ranks.concat(prompts), self.score, rng, calls)
        return Rollout(samples, self.race.rewards(prompts), [list(self.race.outcomes[p].values()) for p in prompts])

    def validate(self, step: int) -> float:
        """The mean score on some validation rows, of prompts that are sampled now."""
        config, count = self._config, self.budget.check_rows
        if config.per_input:
            rng = random.Random(derive_seed(config.seed, "check", step))
            self.budget.spent += count
            return mean_score(self.score_rewritings(rng.sample(self.task.validation, count)))
        # Every check has the same rows and random numbers, so two scores differ by what training has changed.
        rng = random.Random(derive_seed(config.seed, "check"))
        with seeded_rng(derive_seed(config.seed, "check", ranks.rank()), [self._ppo.current_device]):
            prompts = ranks.concat(sample.prompt for sample in self._sample(rng))
        examples = rng.sample(self.task.validation, count)
        pairs = list(islice(zip(cycle(prompts), cycle(examples)), max(count, len(prompts))))
        return fmean(each.score + each.likelihood if each else 0 for each in self.score(pairs))

    def score(self, pairs: list[Pair]) -> Outcomes:
        """The outcomes of pairs that are the same on every rank, which count against the budget."""
        self.budget.spent += len(pairs)  # first, since a request that fails may be paid for in part
        return self.target.score_across_ranks(pairs, in_race=True)

    def rewrite(self, examples: Sequence[Example]) -> list[str]:
        """The agent's likeliest instruction for each example. Every rank generates equally many, as ZeRO-3 needs."""
        size = math.ceil(len(examples) / ranks.world_size())
        own = [examples[min(ranks.rank() * size + offset, len(examples) - 1)] for offset in range(size)]
        samples = self._generate([self._query([example]) for example in own], greedy=True)
        return ranks.concat([s.prompt for s in samples])[: len(examples)]

    def score_rewritings(self, examples: Sequence[Example]) -> Outcomes:
        return self.target.score_across_ranks(list(zip(self.rewrite(examples), examples, strict=True)))

    def _sample(self, rng: random.Random) -> list[Sample]:
        shown = rng.sample(self.task.demonstrations, self._config.num_demonstrations)
        return self._generate([self._query(shown)] * self._config.prompts_per_step)

    def _query(self, examples: Sequence[Example]) -> Tokens:
        """The meta-prompt for these demonstrations, or with `per_input` for this one example."""
        config, tokenizer = self._config, self._ppo.tokenizer
        if config.per_input:
            text = fill_template(meta_prompt(config), prompt=config.seed_prompts[0], input=examples[0].input)
        else:
            shown = "\n\n".join(f"Input: {example.input}\nOutput: {example.answers[0]}" for example in examples)
            text = fill_template(meta_prompt(config), examples=shown)
        if not tokenizer.chat_template:
            return encode(tokenizer, f"{text}\n{config.assistant_prefix}")
        chat = generation_prompt(tokenizer, [{"role": "user", "content": text}])
        chat += close_reasoning(tokenizer, chat) + config.assistant_prefix
        return encode_chat(tokenizer, chat)

    def _check_query_length(self, examples: list[Example]) -> None:
        config, ppo = self._config, self._ppo
        longest = sorted(examples, key=lambda each: -len(ppo.tokenizer.tokenize(each.input + each.answers[0])))
        length = len(self._query(longest[: config.num_demonstrations]))
        if length + config.max_prompt_tokens > ppo.max_length:
            raise UsageError(
                f"With the longest rows, the agent's query has {length} tokens. With `max_prompt_tokens`, that exceeds "
                f"its {ppo.max_length} positions. Lower that or `num_demonstrations`, or drop the longest rows."
            )

    def _generate(self, queries: list[Tokens], *, greedy: bool = False) -> list[Sample]:
        config, size = self._config, self._config.prompts_per_step
        options: dict[str, Any] = {"do_sample": True, "max_new_tokens": config.max_prompt_tokens}
        if greedy:  # these are not trained on, so PPO's warning about `do_sample=False` would not apply
            options["logits_processor"] = [lambda _, scores: scores.where(scores == scores.amax(1, True), -1e30)]
            size = max(size, config.target_batch_size or MODEL_BATCH_SIZE)
        tensors = list(map(torch.tensor, queries))
        responses = self._ppo.generate(tensors, batch_size=size, return_prompt=False, **options)
        return list(map(Sample, queries, responses, map(self._prompt, responses)))

    def _prompt(self, response: Tensor) -> str:
        """The response without its reasoning, and cut to fit the target, which may need more tokens for it."""
        reader = ReplyReader(self._ppo.tokenizer)
        for token in response.tolist():
            reader.read(token)
        return self.target.truncate((reader.reply(len(response)).answer or "").strip())
