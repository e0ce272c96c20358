"""When the watch can afford to ask its sample. Generating and training differ too much by machine to count in rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ...distributed import ranks

_SHARE = 1 / 20  # of the run's time
_MOST_CHECKS = 20
_DECIDED_EVERY = 10  # steps, as the ranks have to agree


class Budget:
    """`cost` is the seconds of the dearest check so far."""

    def __init__(self, step: int) -> None:
        self.cost, self._first_step, self._began = 0.0, step, time.monotonic()

    @contextmanager
    def checking(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        seconds = time.monotonic() - start
        self.cost, self._began = max(self.cost, seconds), self._began + seconds

    def is_due(self, step: int, last_checked: int, total_steps: int) -> bool:
        """The first and the last check are always made. The rest of the budget is spread evenly between them."""
        if step % _DECIDED_EVERY:
            return False
        training = (time.monotonic() - self._began) / (step - self._first_step) * total_steps
        affordable = min(int(_SHARE * training / max(self.cost, 1e-9)), _MOST_CHECKS)
        interval = total_steps / max(affordable - 1, 1)
        return ranks.broadcast(step - last_checked >= interval and total_steps - step >= interval / 2)
