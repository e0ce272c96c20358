"""How many texts a search sends to its target, at most."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from ..distributed import ranks
from ..errors import UsageError
from .config import StablePromptConfig


@dataclass(frozen=True)
class Budget:
    """It takes the numbers of rows."""

    config: StablePromptConfig
    train: int
    validation: int
    test: int

    def calls(self, steps: int) -> int:
        config, agents = self.config, 1 + self.config.frozen_baseline
        prompts, checked = config.prompts_per_step * ranks.count(), min(config.check_rows, self.validation)
        # The anchor is scored at the start, and each check scores both it and the agent.
        checks = 1 + 2 * math.ceil(steps / config.check_every) if config.check_every else 0
        reported = agents + 1 + len(config.seed_prompts)  # with no prompt
        if config.per_input:
            return steps * prompts + checks * checked + reported * (self.validation + self.test)
        rows = min(config.rows_per_step, self.train - config.num_demonstrations)
        choosing = agents * (config.queue_size - 1) * self.validation + reported * (self.validation + self.test)
        return agents * steps * prompts * rows + checks * prompts * checked + choosing

    def affordable_steps(self) -> int:
        """The search is shortened beforehand, so that the final scoring is always paid for."""
        steps, limit = self.config.max_steps, self.config.max_target_calls
        if limit is not None and not (steps := bisect_right(range(1, steps + 1), limit, key=self.calls)):
            raise UsageError(
                f"`max_target_calls` is {limit}, and one step with the final scoring may take {self.calls(1)}. Raise "
                "it, use fewer validation or test rows, or turn `frozen_baseline` off."
            )
        return steps
