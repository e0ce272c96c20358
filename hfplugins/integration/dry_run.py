"""Taking plugins through their set-up and into step one on a model without weights, to hear what is refused.

The rules are the seam's and the plugins' own. Each hook runs until it needs a number that only weights can give.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NoReturn

from torch import nn
from transformers import Trainer

from ..data.side_data import Batch
from ..distributed.layouts import Layout
from ..errors import UsageError
from ..isolation import Patches
from .hooks import Hooks
from .losses import Pass
from .run import Run
from .saving import Memory
from .seam import Seam


class _NeedsWeights(BaseException):
    """No `Exception`, which some code would report as the user's mistake."""


def need_weights(*args: Any, **kwargs: Any) -> NoReturn:
    raise _NeedsWeights


@contextmanager
def until_weights_are_needed() -> Iterator[None]:
    """Let only refusals out. Tensors without values fail in too many ways to tell those from other errors."""
    try:
        yield
    except UsageError:
        raise
    except (_NeedsWeights, Exception):
        return


def forbid_passes(model: nn.Module) -> None:
    for module in model.modules():
        module.register_forward_pre_hook(need_weights)


def dry_run(
    trainer: Trainer,
    plugins: Sequence[Hooks],
    batch: Batch,
    *,
    passive: Sequence[Hooks],
    check_layout: Callable[[], None],
    quiet: bool,
) -> None:
    """The trainer and the plugins are of no use afterwards.

    Args:
        batch: A first one.
        passive: Those of `plugins` whose hooks must not run. They are judged by which ones they have.
        check_layout: Refuses the back end, and is called if a plugin asks for the weights.
        quiet: Whether what plugins report is dropped.
    """
    seam = _DrySeam(trainer, check_layout)
    forbid_passes(trainer.model)

    def setup(original: Callable[..., None], host: Any) -> None:
        host.measure = need_weights  # a user's function must not get this model
        host.side_data = partial(_tried, trainer, host.side_data)
        if quiet:
            host.report = lambda message: None
        with until_weights_are_needed():
            original(host)

    def choose(original: Callable[..., list[Batch]], host: Any, batches: list[Batch]) -> list[Batch]:
        with until_weights_are_needed():
            return original(host, batches)
        return batches

    with Patches() as patches:
        for plugin in plugins:
            patches.set(plugin, "state_dict", dict)
            if any(plugin is other for other in passive):
                for hook in ("setup", "choose_batches", "before_pass", "evaluation_metrics"):
                    patches.set(plugin, hook, partial(getattr(Hooks, hook), plugin))
            patches.wrap(plugin, "setup", setup)
            patches.wrap(plugin, "choose_batches", choose)
        seam.rehearse(list(plugins), batch)


class _DryRun(Run):
    check_layout: Callable[[], None]

    @cached_property
    def layout(self) -> Layout:
        self.check_layout()
        return Layout(self.trainer.model)


class _DrySeam(Seam):
    def __init__(self, trainer: Trainer, check_layout: Callable[[], None]) -> None:
        super().__init__(trainer)
        self.run = run = _DryRun(trainer, self._plugin_metrics)
        run.check_layout, self._patches = check_layout, run.patches

    def rehearse(self, plugins: list[Any], batch: Batch) -> None:
        try:
            self._set_up(plugins, [Memory() for _ in plugins], None)
            self._growth = None  # which needs the loop
            self._get_batch_samples(lambda *_: None, iter([batch]), 1)
            self.run.losses.current = Pass(batch, {})
            for plugin, host in self._overriding("before_pass"):
                with until_weights_are_needed():
                    plugin.before_pass(host, batch)
        finally:
            self.close()


def _tried(trainer: Trainer, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Side data, of which the trainer's loss has been offered a batch."""
    data = prepare(*args, **kwargs)
    with until_weights_are_needed():
        trainer.compute_loss(trainer.model, data.draw(1)[0])
    return data
