"""Checkpoints: a folder that loads as a model, and holds all else that decides the next step."""

import hashlib
import random
from dataclasses import asdict
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import TrainerState

from ..checkpoints import checkpoint
from ..checkpoints.checkpoint import PluginState
from ..data.side_data import digest_of
from ..distributed import ranks
from ..distributed.reference import AdapterOff, Snapshot
from ..distributed.weights import Shards
from ..errors import UsageError
from ..lm.adapters import rewrites_base
from . import model_files, staging
from .controllers import RunningMoments

if TYPE_CHECKING:
    from .trainer import PPOTrainer

_NAME = "ppo"
_KIND = "the kind of reference"
_SCHEDULER_FILE, _HISTORY_FILE = "scheduler.pt", "trainer_state.json"


def save(trainer: "PPOTrainer", folder: Path) -> None:
    if folder.is_file():
        raise UsageError(f"Cannot save the state to {folder}, which is a file.")
    with ranks.failing_together():
        model_files.check_folder(trainer._policy, folder)
    with staging.staged(folder) as place:
        _write(trainer, place)


def _write(trainer: "PPOTrainer", folder: Path) -> None:
    plugins = trainer._events.plugins.states()
    engine, order, reference = trainer._engine, trainer._order, trainer._reference
    fingerprint = None if reference.follows and trainer.ref_model is not None else reference.fingerprint()
    tensors = {}
    if not engine.uses_deepspeed:
        tensors["policy"] = {name: engine.layout.weight(name) for name in engine.layout.parameters}
    moved = isinstance(reference, Snapshot) or any(ranks.gather(fingerprint != trainer._first_reference))
    if moved and not reference.follows:
        tensors["reference"] = {name: tensor.to("cpu", copy=True) for name, tensor in reference.tensors().items()}
    values = {
        "setup": _setup(trainer),
        "inputs": _inputs(trainer),
        "rates": trainer._first_rates,
        "kl_coef": trainer.kl_ctl.value,
        "moments": asdict(trainer._moments),
        "best_score": trainer._best_score,
        "logged_steps": trainer._logged_steps,
        "data": None if order is None else [order.epoch, order.taken],
        "reference": fingerprint,
        "random": _random_state(trainer.current_device),
    }
    first = ranks.index() == 0
    manifest = checkpoint.write_state(
        folder, {_NAME: PluginState(values, tensors), **plugins}, engine.layout.kind, first
    )
    trainer.save_pretrained(folder)
    engine.save_optimizer(folder)
    if first:
        if trainer.lr_scheduler is not None:
            torch.save(trainer.lr_scheduler.state_dict(), folder / _SCHEDULER_FILE)
        trainer.state.save_to_json(str(folder / _HISTORY_FILE))
    ranks.barrier()
    manifest = checkpoint.with_checksums(folder, manifest)
    if first:
        checkpoint.mark_complete(folder, manifest)
    ranks.barrier()


def load(trainer: "PPOTrainer", folder: Path) -> None:
    """All is checked before anything is changed."""
    engine, reference = trainer._engine, trainer._reference
    staging.settle(folder)
    _, states = checkpoint.read_state(folder, [_NAME, *trainer._events.plugins.names])
    values, tensors = states[_NAME].values, states[_NAME].tensors
    policy = {name: engine.layout.weight(name) for name in engine.layout.parameters}
    setup, peft_model = _setup(trainer), trainer._policy.pretrained_model
    kinds = values["setup"][_KIND], setup[_KIND]
    if kinds == ("AdapterOff", "Snapshot") and trainer.config.reference != "initial":  # 0.1's default for any adapter
        if rewrites_base(peft_model):
            ranks.report(
                "So far the run's reference lacked what the adapter took from the base. It is whole from here."
            )
        else:
            ranks.report('The run goes on with its reference, the model without its adapter: `reference="base"`.')
            reference = AdapterOff(trainer.model, trainer._policy, peft_model)
        values["setup"][_KIND] = setup[_KIND]
    with ranks.failing_together():
        for key, now in setup.items():
            if values["setup"][key] != now:
                raise UsageError(f"Cannot resume from {folder}: {key} was {values['setup'][key]}, and is now {now}.")
        for key, now in _inputs(trainer).items():
            if values.get("inputs", {}).get(key, now) != now:
                raise UsageError(
                    f"Cannot resume from {folder}: the run had {key}. Restore what it had, or load the checkpoint as "
                    "the model of a new run."
                )
        holds_model = "reference" in tensors and trainer.ref_model is not None
        if not holds_model and values["reference"] not in (None, reference.fingerprint()):
            raise UsageError(
                f"Cannot resume from {folder}: the reference is not the one that the run had. Build the trainer from "
                "the model that the run started with, not from its checkpoint, and seed any weights that you add."
            )
        if trainer.lr_scheduler is not None and values["rates"] != trainer._first_rates:
            raise UsageError(
                f"Cannot resume from {folder}: its schedule began at {values['rates']}, and this one begins at "
                f"{trainer._first_rates}. For another schedule, load the checkpoint as the model of a new run."
            )
        for kept, own in (("policy", policy), ("reference", reference.tensors())):
            if kept in tensors and _shapes(tensors[kept]) != _shapes(own):
                raise UsageError(f"Cannot resume from {folder}: its {kept} has other weights than this trainer's.")
        try:
            history = TrainerState.load_from_json(str(folder / _HISTORY_FILE))
            schedule = torch.load(folder / _SCHEDULER_FILE, weights_only=True) if trainer.lr_scheduler else {}
        except (OSError, ValueError, RuntimeError, EOFError, UnpicklingError) as error:
            raise UsageError(f"Cannot resume from {folder}, which is damaged: {error}") from error

    engine.load_optimizer(folder)
    if reference is not trainer._reference:
        trainer._reference = trainer._scorer.reference = reference
        trainer._reference_kind = type(reference).__name__
    if values["rates"] != trainer._first_rates:
        ranks.report(f"The learning rate was {values['rates']}, and is {trainer._first_rates} from here on.")
        engine.set_learning_rates(trainer._first_rates)
    for kept, own in (("policy", policy), ("reference", reference.tensors())):
        for name, tensor in tensors.get(kept, {}).items():
            own[name].copy_(tensor)
    if trainer.lr_scheduler is not None:
        trainer.lr_scheduler.load_state_dict(schedule)
    if "reference" in tensors:
        trainer._first_reference = None  # later checkpoints must go on holding it
    if trainer._order is not None:
        trainer._order.resume(*values["data"])
    trainer.kl_ctl.value, trainer._moments = values["kl_coef"], RunningMoments(**values["moments"])
    trainer._best_score, trainer._logged_steps = values["best_score"], values["logged_steps"]
    for name in ("global_step", "epoch", "log_history", "best_metric", "best_global_step", "best_model_checkpoint"):
        setattr(trainer.state, name, getattr(history, name))
    trainer._events.plugins.open(states)
    _set_random_state(values["random"], trainer.current_device)


def _setup(trainer: "PPOTrainer") -> dict[str, Any]:
    """What the saved state only fits if it is the same, named for an error message."""
    engine = trainer._engine
    return {
        "the back end": engine.layout.kind + " under DeepSpeed" * engine.uses_deepspeed,
        "the number of trainable weights": sum(engine.layout.shape(name).numel() for name in engine.layout.parameters),
        _KIND: trainer._reference_kind,
        "the scheduler": trainer.lr_scheduler and type(trainer.lr_scheduler).__name__,
        "the number of rows": None if trainer._order is None else trainer._order.rows,
        "`batch_size`": trainer.config.batch_size,
        "`seed`": trainer.config.seed,
    }


def _inputs(trainer: "PPOTrainer") -> dict[str, Any]:
    """Digests of what the queries are made from, each named for an error message."""
    if trainer._rows_digest is None and trainer.dataset is not None:
        trainer._rows_digest = digest_of(trainer.dataset)
    tokenizer = trainer.tokenizer
    parts = {
        "another chat template": tokenizer.chat_template,
        "another vocabulary": sorted(tokenizer.get_vocab().items()),
    }
    digests = {name: hashlib.sha256(repr(part).encode()).hexdigest()[:16] for name, part in parts.items()}
    return {"other rows in its `dataset`": trainer._rows_digest, **digests}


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
