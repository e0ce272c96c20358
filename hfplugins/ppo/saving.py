"""What the trainer writes: the model with its card, the best model, and checkpoints that resume bit for bit."""

import hashlib
import random
import shutil
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from .. import __version__
from ..checkpoints import checkpoint
from ..checkpoints.checkpoint import PluginState
from ..data.side_data import digest_of
from ..distributed import ranks
from ..distributed.reference import AdapterOff, Reference, Snapshot
from ..distributed.weights import Shards
from ..errors import UsageError
from ..lm.adapters import rewrites_base
from .config import PPOConfig
from .data import Loader
from .events import Events
from .maths import RunningMoments
from .policy import Policy
from .update import Learner

_NAME = "ppo"  # of the trainer's entry, beside those of its plugins
_KIND = "the kind of reference"
_SCHEDULER_FILE, _HISTORY_FILE = "scheduler.pt", "trainer_state.json"
_STAGE = Path(".partial", "checkpoint")  # where a save over an earlier one is written first
_CARD = """\
---
tags: [{tags}]
---

# {name}

A language model with a value head, {made} with hfplugins {version}.

```python
from hfplugins.ppo import {cls}

model = {cls}.from_pretrained(path)  # this folder or repository
```

transformers' own `{auto_class}` loads it too, without the value head.
"""
_TUNED = {"tags": "hfplugins, ppo, reinforcement-learning", "made": "tuned by PPO"}
_SAMPLED = {"tags": "hfplugins", "made": "sampled but not trained"}


class Saver:
    """The files of one trainer. A checkpoint loads as a model, and holds all else that decides the next step."""

    def __init__(
        self, config: PPOConfig, policy: Policy, learner: Learner, events: Events, tokenizer: Any, data: Loader | None
    ) -> None:
        self._config, self._tokenizer, self._data = config, tokenizer, data
        self._policy, self._engine, self._learner, self._events = policy, policy.engine, learner, events
        self._first_rates = policy.engine.learning_rates()
        self._first_kind = type(policy.reference).__name__  # a plugin may replace the reference
        self._first_fingerprint: str | None = policy.reference.fingerprint()
        self.last_checkpoint: Path | None = None  # that was saved or loaded
        self.is_tuned = True

    def save_model(self, folder: Path) -> None:
        model, card = self._policy.model, folder / "README.md"
        has_card = card.exists()  # PEFT writes one of its own
        model.save_pretrained(folder)
        if ranks.rank() == 0:
            self._tokenizer.save_pretrained(folder)
            if not has_card:
                fields = {"cls": type(model).__name__, "auto_class": model.auto_class.__name__}
                fields |= _TUNED if self.is_tuned else _SAMPLED
                card.write_text(_CARD.format(name=folder.resolve().name, version=__version__, **fields), "utf-8")

    def save_history(self) -> None:
        """Leave the logs in any `output_dir`, for `hfplugins report`. The first rank may call it alone."""
        if self._config.output_dir and ranks.rank() == 0:
            (folder := Path(self._config.output_dir)).mkdir(parents=True, exist_ok=True)
            self._events.state.save_to_json(str(folder / _HISTORY_FILE))

    def save_best(self, folder: Path, *, is_first: bool) -> None:
        """Replace the model in `folder`. An interruption leaves a whole one there, or in `folder.new`."""
        if any(ranks.gather(is_first and folder.exists())):
            raise UsageError(
                f"{folder} is an earlier run's, which the untrained model would replace. Resume that run, move the "
                "folder, or choose another `output_dir`."
            )
        self.save_model(new := folder.with_suffix(".new"))
        if ranks.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            new.rename(folder)

    def save_state(self, folder: Path, lr_scheduler: Any) -> None:
        """Write a checkpoint. An interruption leaves the one that was there or the new one, and the user's files."""
        with ranks.failing_together():
            self._policy.model.check_folder(folder)
        _finish_staged_save(folder)
        is_vacant = ranks.broadcast(not (folder.is_dir() and any(folder.iterdir())))
        place, is_first = folder if is_vacant else folder / _STAGE, ranks.rank() == 0
        plugins = self._events.plugin_states()
        states = {_NAME: self._state(lr_scheduler), **plugins}
        manifest = checkpoint.write_state(place, states, self._engine.layout.kind, is_first)
        self.save_model(place)
        self._engine.save_optimizer(place)
        if is_first:
            if lr_scheduler is not None:
                torch.save(lr_scheduler.state_dict(), place / _SCHEDULER_FILE)
            self._events.state.save_to_json(str(place / _HISTORY_FILE))
        ranks.barrier()
        manifest = checkpoint.with_checksums(place, manifest)
        if is_first:
            checkpoint.mark_complete(place, manifest)
        ranks.barrier()
        _finish_staged_save(folder)
        self.last_checkpoint = folder

    def load_state(self, folder: Path, lr_scheduler: Any) -> None:
        """Go on from a checkpoint. All is checked before anything is changed."""
        policy, events = self._policy, self._events
        _finish_staged_save(folder)
        _, states = checkpoint.read_state(folder, [_NAME, *events.plugin_names])
        values, tensors = states[_NAME].values, states[_NAME].tensors
        reference = self._saved_reference(values["setup"])
        with ranks.failing_together():
            if reason := self._mismatch(states[_NAME], reference, lr_scheduler):
                raise UsageError(f"Cannot resume from {folder}: {reason}")
            try:
                history = TrainerState.load_from_json(str(folder / _HISTORY_FILE))
                schedule = torch.load(folder / _SCHEDULER_FILE, weights_only=True) if lr_scheduler else {}
            except (OSError, ValueError, RuntimeError, EOFError, UnpicklingError) as error:
                raise UsageError(f"Cannot resume from {folder}, which is damaged: {error}") from error

        self._engine.load_optimizer(folder)
        if values["rates"] != self._first_rates:
            ranks.report(f"The learning rate was {values['rates']}, and is {self._first_rates} from here on.")
            self._engine.set_learning_rates(self._first_rates)
        if lr_scheduler is not None:
            lr_scheduler.load_state_dict(schedule)
        if reference is not policy.reference:
            policy.reference, self._first_kind = reference, type(reference).__name__
        for part, own in self._weights(reference).items():
            for name, tensor in tensors.get(part, {}).items():
                own[name].copy_(tensor)
        if "reference" in tensors:
            self._first_fingerprint = None  # later checkpoints must go on holding it
        if self._data is not None:
            self._data.order.resume(*values["data"])
        self._learner.kl_ctl.value, self._learner.moments = values["kl_coef"], RunningMoments(**values["moments"])
        events.logged_steps, events.state.best_metric = values["logged_steps"], values["best_score"]
        for name in ("global_step", "epoch", "log_history", "best_global_step", "best_model_checkpoint"):
            setattr(events.state, name, getattr(history, name))
        events.set_up_plugins(states)
        _set_random_state(values["random"], policy.device)
        self.last_checkpoint = folder

    def _state(self, lr_scheduler: Any) -> PluginState:
        reference = self._policy.reference
        fingerprint = None if reference.follows and self._policy.ref_model is not None else reference.fingerprint()
        weights, tensors = self._weights(reference), {}
        if not self._engine.uses_deepspeed:  # whose own checkpoint holds them
            tensors["policy"] = weights["policy"]
        has_moved = isinstance(reference, Snapshot) or any(ranks.gather(fingerprint != self._first_fingerprint))
        if has_moved and not reference.follows:
            tensors["reference"] = {name: tensor.to("cpu", copy=True) for name, tensor in weights["reference"].items()}
        values = {
            "setup": self._setup(lr_scheduler),
            "inputs": self._digests(),
            "rates": self._first_rates,
            "kl_coef": self._learner.kl_ctl.value,
            "moments": asdict(self._learner.moments),
            "best_score": self._events.state.best_metric,
            "logged_steps": self._events.logged_steps,
            "data": self._data and [self._data.order.epoch, self._data.order.taken],
            "reference": fingerprint,
            "random": _random_state(self._policy.device),
        }
        return PluginState(values, tensors)

    def _mismatch(self, saved: PluginState, reference: Reference, lr_scheduler: Any) -> str | None:
        """Why the saved state does not fit this trainer, and the way out."""
        values, new_run = saved.values, "load the checkpoint as the model of a new run"
        for key, now in self._setup(lr_scheduler).items():
            if values["setup"][key] != now:
                return f"{key} was {values['setup'][key]}, and is now {now}."
        for key, now in self._digests().items():
            if values.get("inputs", {}).get(key, now) != now:
                return f"the run had {key}. Restore what it had, or {new_run}."
        holds_ref_model = "reference" in saved.tensors and self._policy.ref_model is not None
        if not holds_ref_model and values["reference"] not in (None, reference.fingerprint()):
            return (
                "the reference is not the one that the run had. Build the trainer from the model that the run "
                "started with, not from its checkpoint, and seed any weights that you add."
            )
        if lr_scheduler is not None and values["rates"] != self._first_rates:
            return (
                f"its schedule began at {values['rates']}, and this one begins at {self._first_rates}. "
                f"For another schedule, {new_run}."
            )
        for part, own in self._weights(reference).items():
            if part in saved.tensors and _shapes(saved.tensors[part]) != _shapes(own):
                return f"its {part} has other weights than this trainer's."
        return None

    def _saved_reference(self, setup: dict[str, Any]) -> Reference:
        """The reference to go on with. Version 0.1 switched any adapter off by default, and its runs keep to that."""
        policy = self._policy
        if (setup[_KIND], self._first_kind) != ("AdapterOff", "Snapshot") or self._config.reference == "initial":
            return policy.reference
        setup[_KIND] = self._first_kind
        if rewrites_base(policy.model.pretrained_model):
            ranks.report(
                "So far the run's reference lacked what the adapter took from the base. It is whole from here."
            )
            return policy.reference
        ranks.report('The run goes on with its reference, the model without its adapter: `reference="base"`.')
        return AdapterOff(self._engine.model, policy.model, policy.model.pretrained_model)

    def _weights(self, reference: Reference) -> dict[str, Shards]:
        layout = self._engine.layout
        return {"policy": {name: layout.weight(name) for name in layout.parameters}, "reference": reference.tensors()}

    def _setup(self, lr_scheduler: Any) -> dict[str, Any]:
        """What must be the same for a saved state to fit, named for an error message."""
        layout = self._engine.layout
        return {
            "the back end": layout.kind + " under DeepSpeed" * self._engine.uses_deepspeed,
            "the number of trainable weights": sum(layout.shape(name).numel() for name in layout.parameters),
            _KIND: self._first_kind,
            "the scheduler": lr_scheduler and type(lr_scheduler).__name__,
            "the number of rows": self._data and len(self._data.rows),
            "`batch_size`": self._config.batch_size,
            "`seed`": self._config.seed,
        }

    def _digests(self) -> dict[str, str | None]:
        """Digests of what the queries are made from, each named for an error message."""
        parts = {
            "another chat template": self._tokenizer.chat_template,
            "another vocabulary": sorted(self._tokenizer.get_vocab().items()),
        }
        digests = {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}
        return {"other rows in its `dataset`": self._rows_digest, **digests}

    @cached_property
    def _rows_digest(self) -> str | None:
        return None if self._data is None else digest_of(self._data.rows)


def _finish_staged_save(folder: Path) -> None:
    """Move a complete save into place, or finish doing so, and drop one that is not complete. Every rank must call."""
    stage = folder / _STAGE
    with ranks.failing_together():
        if ranks.rank() == 0 and stage.parent.exists():
            if checkpoint.was_completed(stage):
                # The manifest goes last, since until then it says that the rest is worth moving.
                for path in sorted(filter(Path.is_file, stage.rglob("*")), key=lambda p: p.name == "manifest.json"):
                    if not ((place := folder / path.relative_to(stage)).name == "README.md" and place.exists()):
                        place.parent.mkdir(parents=True, exist_ok=True)
                        path.replace(place)
            shutil.rmtree(stage.parent)


def _shapes(shards: Shards) -> dict[str, torch.Size]:
    return {name: shard.shape for name, shard in shards.items()}


def _random_state(device: torch.device) -> dict[str, Any]:
    """Long arrays are hex strings, which keep the manifest short."""
    version, words, gauss = random.getstate()
    name, keys, *rest = np.random.get_state()
    generators = [torch.get_rng_state()]
    if device.type != "cpu":
        generators.append(torch.get_device_module(device).get_rng_state(device))
    return {
        "python": [version, np.array(words, "<u4").tobytes().hex(), gauss],
        "numpy": [name, np.array(keys, "<u4").tobytes().hex(), *rest],
        "torch": [generator.numpy().tobytes().hex() for generator in generators],
    }


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(bytes.fromhex(words), "<u4").tolist()), gauss))
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.frombuffer(bytes.fromhex(keys), "<u4"), position, has_gauss, gauss))
    cpu, *others = (torch.frombuffer(bytearray.fromhex(each), dtype=torch.uint8) for each in state["torch"])
    torch.set_rng_state(cpu)
    if others and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(others[0], device)
