"""The seam: wrappers on one trainer instance that turn its loop into `Plugin`'s hooks, for one `train()`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from ..checkpoints.checkpoint import PluginState, read_state
from ..compat import restore_default_adapter
from ..data.side_data import Batch
from ..distributed.layouts import Layout
from ..distributed.passes import release_gathered
from ..distributed.quantised import keep_differentiable
from ..errors import UsageError
from . import evaluation, limits
from .best import choose_best
from .final_step import step_of_weights
from .finite import FiniteCheck
from .growth import Growth
from .hooks import Hooks, overrides, set_up, unique_names
from .host import Host
from .hub import hold_pushes
from .losses import Pass
from .record import PluginRecord
from .run import Run
from .saving import Saver, Snapshots, stop_at_max_steps
from .trainers import framework_of

Original = Callable[..., Any]
Bound = list[tuple[Hooks, Host]]
_ATTRIBUTE = "_hfplugins_seam"
_OURS = "_host"  # the key in a plugin's saved state for what the seam keeps on its behalf


class Seam:
    """The wrappers of one `train()`. They call the plugins' hooks in the order in which those were added."""

    def __init__(self, trainer: Trainer) -> None:
        limits.check_trainer(trainer)
        framework_of(trainer).check()
        self.trainer = trainer
        self.state = trainer.state
        self.run = Run(trainer, self._plugin_metrics)
        self._plugins: Bound = []
        self._patches = self.run.patches
        self._contexts: ExitStack | None = None  # those of `before_pass`, while a micro-batch runs
        self._loss_seen = self._batches_seen = self._updated = self._concluded = False
        self._replaced_by: str | None = None
        self._growth: Growth | None = None

    @staticmethod
    def of(trainer: Trainer) -> "Seam | None":
        return vars(trainer).get(_ATTRIBUTE)

    def open(self, plugins: list[Hooks], snapshots: list[Snapshots], checkpoint: Path | None) -> None:
        try:
            self._set_up(plugins, snapshots, checkpoint)
            self._wrap()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._patches.close()

    def _plugin_metrics(self) -> dict[str, float]:
        return {
            f"eval_{host.name}/{key}": value
            for plugin, host in self._overriding("evaluation_metrics")
            for key, value in plugin.evaluation_metrics(host).items()
        }

    def _set_up(self, plugins: list[Hooks], snapshots: list[Snapshots], checkpoint: Path | None) -> None:
        trainer, names = self.trainer, unique_names([type(plugin) for plugin in plugins])
        for plugin, name, kept in zip(plugins, names, snapshots, strict=True):
            kept.follow(trainer.model, name)
            self._plugins.append((plugin, Host(self.run, name, PluginRecord(kept.stored, kept.tables))))
        for plugin, _ in self._overriding("choose_batches"):
            limits.check_batch_choice(trainer, type(plugin).__name__)
        for plugin, _ in self._overriding("before_update"):
            limits.check_gradient_edits(trainer, type(plugin).__name__)
        keep_differentiable(trainer.model, self._patches.set)
        Saver(trainer, self._collect).install(self._patches)
        if measuring := self._overriding("evaluation_metrics"):
            evaluation.add_metrics(trainer, self._patches, self._plugin_metrics)

        if framework_of(trainer).counts_epochs() and (adders := self._overriding("steps_to_add")):
            self._growth = Growth(trainer, lambda rest: sum(p.steps_to_add(host, rest) for p, host in adders))

        saved: dict[str, PluginState] = {}
        if checkpoint is not None:
            restore_default_adapter(trainer, checkpoint)
            saved_under, saved = read_state(checkpoint, names)
            for name, kept in zip(names, snapshots, strict=True):
                kept.clear()
                kept.tables.update(saved[name].tables)
                if saved[name].tensors:
                    kept.load(saved[name].tensors, saved_under, self.run.layout, checkpoint)
        with self.run.losses.rng_preserved():
            for plugin, host in sorted(self._plugins, key=lambda pair: pair not in measuring):  # others may evaluate
                ours = saved[host.name].values.pop(_OURS, {}) if saved else {}
                set_up(plugin, host, saved[host.name].values if saved else None)
                host.record.finish_setup(ours.get("digests", {}))
                if self._growth is not None and "growth" in ours:
                    self._growth.load_state_dict(ours["growth"])

    def _wrap(self) -> None:
        trainer, handler, wrap = self.trainer, self.trainer.callback_handler, self._patches.wrap
        self._patches.set(trainer, _ATTRIBUTE, self)
        stop_at_max_steps(trainer, self._patches)
        wrap(trainer, "get_batch_samples", self._get_batch_samples)
        wrap(trainer, "training_step", self._training_step)
        wrap(trainer, "compute_loss", self._compute_loss)
        wrap(trainer, "log", self._log)
        wrap(handler, "on_step_end", self._on_step_end)
        wrap(handler, "on_train_end", self._on_train_end)
        wrap(trainer, "_evaluate", self._evaluate)
        wrap(trainer, "_finalize_training", self._finalize_training)
        if self.run.engine is not None:
            wrap(self.run.engine, "step", self._engine_step)
        choose_best(trainer, self._patches, [host.name for _, host in self._overriding("evaluation_metrics")])
        FiniteCheck(trainer, lambda: any(p.recover_from_nan(host) for p, host in self._plugins)).install(self._patches)
        hold_pushes(trainer, self._patches)
        if self._growth is not None:
            self._growth.install(self._patches)
        # `train()` is already running and cannot be wrapped, so all that it goes on to call closes the seam on error.
        for name in ("_run_epoch", "_evaluate", "_finalize_training"):
            wrap(trainer, name, self._guarded)
        wrap(handler, "on_epoch_begin", self._guarded)
        for callback in handler.callbacks:
            wrap(callback, "on_train_begin", self._guarded)

    def _overriding(self, *hooks: str) -> Bound:
        """The plugins that override any of these hooks."""
        return [pair for pair in self._plugins if any(overrides(type(pair[0]), hook) for hook in hooks)]

    def _collect(self) -> tuple[str, dict[str, PluginState]]:
        growth = {} if self._growth is None else {"growth": self._growth.state_dict()}
        states = {}
        for plugin, host in self._plugins:
            values = {**plugin.state_dict(), _OURS: {"digests": host.record.digests, **growth}}
            states[host.name] = PluginState(values, host.record.snapshots, host.record.tables)
        return self.run.layout.kind if any(state.tensors for state in states.values()) else Layout.kind, states

    def _guarded(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException:
            self.close()
            raise

    def _get_batch_samples(self, original: Original, source: Iterator[Batch], count: int, *args: Any) -> Any:
        self.run.flush_logs()
        self.run.step, self.run.micro_batch = self.state.global_step, 0
        self.run.step_loss = torch.zeros_like(self.run.step_loss)
        self._replaced_by, self._batches_seen = None, True
        choosers, reviewers = self._overriding("choose_batches"), self._overriding("review_batches")
        if choosers or reviewers:
            source = iter(self._chosen_batches(source, count, choosers, reviewers))
        self.run.batches, *rest = original(source, count, *args)  # which counts their tokens
        return self.run.batches, *rest

    def _chosen_batches(self, source: Iterator[Batch], count: int, choosers: Bound, reviewers: Bound) -> list[Batch]:
        if self._growth is None:
            batches = list(islice(source, count))
        else:
            batches = self._growth.begin_step(source, count)
            choosers.sort(key=lambda pair: not pair[0].steps_to_add(pair[1], 1))  # the others get its batches
        for plugin, host in choosers if batches else ():
            chosen = plugin.choose_batches(host, list(batches))
            if not isinstance(chosen, list) or len(chosen) != len(batches):
                raise UsageError(f"`{type(plugin).__name__}.choose_batches` must return as many batches as it got.")
            if any(new is not old for new, old in zip(chosen, batches, strict=True)):
                if self._replaced_by is not None:
                    raise UsageError(
                        f"{self._replaced_by} and {host.name} both replace the batches of step {self.run.step}, so one "
                        "would undo the other. Use one of them, and give it the rows of both."
                    )
                batches = self.trainer._prepare_input(chosen)  # to the device, where the loader puts its own
                self._replaced_by = host.name
        for plugin, host in reviewers if batches and self._replaced_by is None else ():
            batches = plugin.review_batches(host, batches)
        return batches

    def _training_step(self, original: Original, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        self._loss_seen = False
        self.run.note_rows(inputs)
        try:
            with ExitStack() as self._contexts:
                loss = original(model, inputs, *args, **kwargs)
                self._end_pass()
        except Exception as error:
            if self._replaced_by is not None:
                error.add_note(f"This happened on a batch that the {self._replaced_by} plugin supplied.")
            raise
        finally:
            self._contexts = self.run.losses.current = None
        self.run.step_loss = self.run.step_loss + loss.detach()
        self.run.micro_batch += 1
        if self.run.engine is None and self.trainer.accelerator.sync_gradients:
            self._before_update()
        return loss

    def _compute_loss(self, original: Original, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        contexts = self._contexts
        if contexts is None or not torch.is_grad_enabled():  # evaluation
            return original(model, inputs, *args, **kwargs)
        arguments = dict(zip(("return_outputs", "num_items_in_batch"), args, strict=False), **kwargs)
        if not (plugins := self._overriding("before_pass", "adjust_loss")):
            return self.run.losses.compute(model, inputs, **arguments)
        if self._loss_seen:
            raise self._own_training_step("more than once")
        self._loss_seen = True
        batch = copy.copy(inputs)  # a loss may pop the labels
        self.run.losses.current = Pass(batch, {k: v for k, v in arguments.items() if k != "return_outputs"})
        # Every plugin probes the clean model, whatever their order.
        for context in [plugin.before_pass(host, batch) for plugin, host in plugins]:
            if context is not None:
                contexts.enter_context(context)
        result = self.run.losses.compute(model, inputs, **arguments)
        loss, *rest = result if isinstance(result, tuple) else (result,)
        factor = self.run.losses.mean_factor(arguments)
        for plugin, host in self._overriding("adjust_loss"):
            loss = plugin.adjust_loss(host, batch, loss * factor) / factor
        return (loss, *rest) if rest else loss

    def _end_pass(self) -> None:
        self.run.losses.current = None
        if self._contexts is not None:
            self._contexts.close()
        if not self._loss_seen and self._overriding("before_pass", "adjust_loss"):
            raise self._own_training_step("never")

    def _own_training_step(self, how_often: str) -> UsageError:
        plugin = type(self._overriding("before_pass", "adjust_loss")[0][0]).__name__
        return UsageError(
            f"{plugin} works through `compute_loss`, and `{type(self.trainer).__name__}.training_step` calls it "
            f"{how_often}. Move the forward passes into `compute_loss`, and call that once per micro-batch."
        )

    def _engine_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Under DeepSpeed the update happens inside `training_step`, right after the last backward."""
        self._end_pass()
        if self._updated:
            raise UsageError(
                f"`{type(self.trainer).__name__}.training_step` calls `accelerator.backward` twice, and DeepSpeed "
                "takes an optimizer step in each. Add the losses and call it once."
            )
        self._before_update()
        return original(*args, **kwargs)

    def _before_update(self) -> None:
        self._updated = True
        if not (plugins := self._overriding("before_update")):
            return
        self.run.update.loss_scale, self.run.update.task_gradient_norm = self.run.losses.loss_scale(), None
        try:
            with self.run.layout.editing_gradients():
                for plugin, host in plugins:
                    self.run.update.plugins_follow = plugin is not plugins[-1][0]
                    plugin.before_update(host)
        finally:
            self.run.update.loss_scale = None

    def _on_step_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not (self._batches_seen and self._updated):
            raise UsageError(
                f"{type(self.trainer).__name__} took a step without `get_batch_samples`, `training_step` or "
                "`accelerator.backward`, through which plugins act. They cannot work with a training loop of its own."
            )
        self._batches_seen = self._updated = False
        with nullcontext() if self._growth is None else self._growth.ending_step():
            for plugin, host in self._plugins:
                plugin.after_update(host)
        return original(*args, **kwargs)

    def _evaluate(self, original: Original, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = original(*args, **kwargs)
        for plugin, host in self._plugins:
            plugin.after_evaluation(host, metrics)
        return metrics

    def _finalize_training(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.run.flush_logs()
        for plugin, host in self._plugins:
            plugin.after_last_step(host)
        if self.trainer.args.load_best_model_at_end and self.state.best_model_checkpoint is not None:
            self._patches.wrap(self.trainer, "_load_best_model", self._load_best_model)
        else:
            self._conclude()
        return original(*args, **kwargs)

    def _load_best_model(self, original: Original) -> None:
        original()
        self._conclude()

    def _conclude(self) -> None:
        self.run.step, self._concluded = step_of_weights(self.trainer), True
        if plugins := self._overriding("adjust_final_weights", "after_training"):
            release_gathered(self.trainer.model_wrapped)  # or the model could answer with what it held before
        try:
            for plugin, host in plugins:
                plugin.adjust_final_weights(host)
            for plugin, host in plugins:
                plugin.after_training(host)
            if self._overriding("after_last_step", "adjust_final_weights"):
                framework_of(self.trainer).keep_final_weights()
        finally:
            self.trainer.save_state()  # for `hfplugins report`: what was logged last is in no checkpoint

    def _log(self, original: Original, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and self._contexts is None:  # the loop's line, on all ranks
            self.run.logs_at_will |= not self.run.logs_after(self.state.global_step)
            means = self.run.means.drain()
            logs.update(means)
            if penalties := [value for key, value in means.items() if key.endswith("/penalty")]:
                logs["total_loss"] = logs["loss"] + sum(penalties)
        original(logs, *args, **kwargs)

    def _on_train_end(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        try:
            if not self._concluded:
                raise limits.unrecognised("it ended without `_finalize_training`, in which plugins check the weights")
            return original(*args, **kwargs)
        finally:
            self.close()
