"""Names of modules as users know them, and PEFT's `target_modules` convention for choosing among them."""

import re
from collections.abc import Sequence

from torch import nn

from ..errors import UsageError
from . import ranks

Targets = str | Sequence[str] | None

_WRAPPERS = re.compile(r"\.?\b(_orig_mod|_checkpoint_wrapped_module)\b")


def plain_name(name: str) -> str:
    """A module's or parameter's name without what PEFT, `torch.compile` and checkpoint wrappers add."""
    return _WRAPPERS.sub("", name).removeprefix(".").removeprefix("base_model.model.")


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {plain_name(name): module for name, module in model.named_modules()}


def check_targets(targets: Targets) -> Targets:
    """Return `targets` if it is None, a regular expression or a collection of name suffixes."""
    if isinstance(targets, str):
        try:
            re.compile(targets)
        except re.error as error:
            raise UsageError(f"`target_modules` {targets!r} is not a regular expression: {error}.") from None
    elif targets is not None:
        if not (isinstance(targets, list | tuple | set) and targets and all(isinstance(t, str) for t in targets)):
            raise UsageError(f"`target_modules` must be a regular expression or a list of names; got {targets!r}.")
        return list(targets)
    return targets


def match_modules(model: nn.Module, targets: str | Sequence[str]) -> dict[str, nn.Module]:
    """The modules whose whole name matches a string, or whose name ends with an entry of a list."""
    modules = named_modules(model)
    patterns = {targets: targets} if isinstance(targets, str) else {t: rf"(.*\.)?{re.escape(t)}" for t in targets}
    found = {target: {n for n in modules if re.fullmatch(pattern, n)} for target, pattern in patterns.items()}
    names = set().union(*found.values())
    if not names:
        endings = sorted({ending for name in modules if not (ending := name.rpartition(".")[2]).isdigit() and ending})
        raise UsageError(
            f"`target_modules={targets!r}` matches no module of {type(model).__name__}. A string is a regular "
            f"expression for the whole name, and a list holds name endings, such as: {', '.join(endings[:24])}."
        )
    if unmatched := [target for target, matches in found.items() if not matches]:
        ranks.report(f"These `target_modules` match no module: {', '.join(unmatched)}.")
    return {name: module for name, module in modules.items() if name in names}
