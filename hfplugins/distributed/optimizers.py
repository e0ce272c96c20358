"""Reaching an optimizer through its wrappers, making it forget what it has seen, and scaling its steps."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ..isolation import Patches

# State that begins at 0. It is zeroed in place, since ZeRO and FSDP keep views of it and expect to find it in a save.
_SUMS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum"}
_SUMS |= {"state1", "state2", "absmax1", "absmax2", "unorm_vec"}  # of bitsandbytes, which never frees a paged buffer
_CONSTANTS = {"qmap1", "qmap2"}


def innermost(optimizer: Any) -> Any:
    """Without accelerate's and ZeRO's wrappers."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        optimizer = inner
    return optimizer


def reset_moments(optimizer: Any) -> None:
    """Adam's count goes back to 0 too. Without its bias correction, the next steps would be several times larger."""
    for inner in _stepping(optimizer):
        for parameter, state in list(inner.state.items()):
            if (sums := state.keys() - _CONSTANTS) <= _SUMS:
                for key in sums:
                    state[key] = state[key].zero_() if isinstance(state[key], Tensor) else state[key] and 0
            else:
                del inner.state[parameter]  # the next step sets it up again


def scale_steps(optimizer: Any, factor: Callable[[], float], patches: Patches) -> None:
    """Multiply the learning rates by `factor()` within each step, so that no scheduler or checkpoint sees it.

    Give the outermost wrapper, since accelerate's loss scaler replaces the `step` of the optimizer inside.
    """

    def step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        groups = [group for inner in _stepping(optimizer) for group in inner.param_groups]
        rates = [(group, group["lr"]) for group in groups if group.get("lr") is not None]  # Adafactor may have none
        try:
            for group, rate in rates:
                group["lr"] = rate * factor()
            return original(*args, **kwargs)
        finally:
            for group, rate in rates:
                group["lr"] = rate

    patches.wrap(optimizer, "step", step)


def _stepping(optimizer: Any) -> Iterator[Any]:
    """The optimizers inside the wrappers. ZeRO-3 has a second for what it does not offload."""
    if (inner := getattr(optimizer, "optimizer", optimizer)) is optimizer:
        yield optimizer
        return
    yield from _stepping(inner)
    if (backup := vars(optimizer).get("backup_optimizer")) is not None:
        yield from _stepping(backup)
