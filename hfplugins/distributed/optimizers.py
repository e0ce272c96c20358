"""Reaching an optimizer through its wrappers, and making it forget what it has seen."""

from typing import Any

from torch import Tensor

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
    if (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer:
        reset_moments(inner)
        if (backup := vars(optimizer).get("backup_optimizer")) is not None:  # for what ZeRO-3 does not offload
            reset_moments(backup)
        return
    for parameter, state in list(optimizer.state.items()):
        if (sums := state.keys() - _CONSTANTS) <= _SUMS:
            for key in sums:
                state[key] = state[key].zero_() if isinstance(state[key], Tensor) else state[key] and 0
        else:
            del optimizer.state[parameter]  # the next step sets it up again
