"""How many texts a search may still send to its target."""

import math

from ..distributed import ranks
from ..errors import UsageError
from .task import Task

FROZEN_SHARE = 0.25  # of the steps or the calls, which the frozen agent has before training starts


class Budget:
    """`max_target_calls`, less the most that the final scoring can take. `spent` counts the texts of all ranks."""

    def __init__(self, task: Task, *, trains: bool) -> None:
        self._task, self.spent = task, 0
        self._prompts = task.config.prompts_per_step * ranks.world_size()
        self.check_rows = min(task.config.check_rows, len(task.validation))
        self.plan(trains=trains)

    def plan(self, *, trains: bool) -> None:
        """Share out the calls. Training also needs some for its checks, and for the frozen agent beside it."""
        task, config, world = self._task, self._task.config, ranks.world_size()
        checks = trains and bool(config.check_every)
        agents = 1 + (trains and config.frozen_baseline)
        own = len(config.seed_prompts) + 1  # the 1 is no prompt
        final = (agents + own) * (len(task.validation) + len(task.test))
        if config.per_input:
            self.step, self.check = self._prompts, 2 * self.check_rows * checks  # the anchor is scored again
            start = self.step + self.check // 2
        else:
            self.step = self._prompts * min(config.first_rows, len(task.scored))
            self.check = max(self.check_rows, self._prompts) * checks
            final += (config.queue_size - 1) * len(task.validation)
            start = world * len(task.scored) + agents * self.step + self.check
        limit = config.max_target_calls or math.inf
        if limit < (least := start + self.check + final):
            raise UsageError(
                f"`max_target_calls` is {limit}, and one step with the final scoring may take {least}. "
                "Raise it, use fewer validation or test rows, or lower `queue_size`."
            )
        self.total = limit - final
        self.frozen_total = min(self.total * FROZEN_SHARE, self.total - self.step - 2 * self.check)

    @property
    def left(self) -> float:
        """What the next step may spend, so that any anchor can still be checked after it."""
        return self.total - self.spent - self.check

    def recount(self, steps: int, frozen_steps: int) -> None:
        """Set `spent` for a checkpoint of version 1, which kept no count. Each prompt met all of its rows."""
        config = self._task.config
        checks = 3 + 2 * (steps // config.check_every) if config.check_every else 0
        if config.per_input:
            self.spent = steps * self._prompts + checks * self.check_rows
        else:
            rows = min(config.rows_per_step, len(self._task.train) - config.num_demonstrations)
            self.spent = self._prompts * ((steps + frozen_steps) * rows + checks * self.check_rows)
