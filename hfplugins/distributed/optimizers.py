"""Reaching an optimizer through its wrappers, and making it forget what it has seen."""

from typing import Any

from torch import Tensor

# State that begins at 0. It is zeroed in place, since ZeRO and FSDP keep views of it and expect to find it in a save.
_SUMS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum"}


def innermost(optimizer: Any) -> Any:
    """Without accelerate's and ZeRO's wrappers."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        optimizer = inner
    return optimizer


def reset_moments(optimizer: Any) -> None:
    """Adam's count goes back to 0 too. Without its bias correction, the next steps would be several times larger."""
    optimizer = innermost(optimizer)
    for parameter, state in list(optimizer.state.items()):
        if state.keys() <= _SUMS:
            for key, value in state.items():
                state[key] = value.zero_() if isinstance(value, Tensor) else value and 0
        else:
            del optimizer.state[parameter]  # the next step sets it up again
