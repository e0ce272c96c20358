"""Running a case with a real trainer, or with its oracle, and comparing what comes out."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PrinterCallback

from hfplugins import Plugin
from hfplugins.data.side_data import SideData
from hfplugins.errors import UsageError
from hfplugins.isolation import derive_seed
from tests import tiny

from . import backends, methods, oracles
from .case import BATCH_SIZE, LEARNING_RATE, Case
from .hosts import HOSTS, UNAVERAGED_FAMILIES

TOLERANCE = 1e-6
LEAST_EFFECT = 100 * TOLERANCE
SIDE_ROWS = 5  # odd, so that the ranks get unequal shares and the last batch is short

Weights = dict[str, Tensor]


@dataclass
class Outcome:
    """What one rank saw of a run."""

    backend: str
    weights: Weights
    logs: list[dict[str, float]]  # one for each step
    windows: list[oracles.Window] = field(default_factory=list)
    state_bytes: int = 0  # of the tensors that the plugins hold

    def logged(self, key: str) -> list[float]:
        return [line[key] for line in self.logs]


class _Recording:
    """Notes the micro-batches that are trained on, through the one public method that is shown each of them once."""

    def floating_point_ops(self: Any, inputs: dict[str, Any]) -> int:
        if buffered := getattr(self, "_buffered_inputs", None):  # GRPO trains on what it generated from `inputs`
            inputs = buffered[(self._step - 1) % len(buffered)]
        self.windows[self.state.global_step].append(send_to_device(dict(inputs), "cpu"))
        return 0


def build_model(case: Case) -> Any:
    return _adapted(case, _base_model(case))


def side_rows(case: Case) -> list[dict[str, Any]]:
    return HOSTS[case.host].side_rows(SIDE_ROWS, 1, case.family)


def build_plugins(case: Case) -> list[Any]:
    return [methods.build_plugin(setting, side_rows(case), case.family) for setting in case.plugins]


def build_trainer(case: Case, folder: Path, *, keywords: dict[str, Any] | None = None, **arguments: Any) -> Any:
    """`arguments` override the case's training arguments, and `keywords` those of the trainer's constructor."""
    backends.reset()
    methods.unaligned(case.family)  # before ZeRO-3 would partition it
    host, base = HOSTS[case.host], _base_model(case)
    given = host.keywords(host.rows(case.rows, 0, case.family), lambda: None if case.lora else _base_model(case))
    settings = {"output_dir": folder, **_training_arguments(case), **host.arguments, **arguments}
    args = tiny.arguments(config_class=host.config, **settings)
    model = _adapted(case, backends.reload_sharded(case, base, folder / "base"))
    given |= {"model": model, "args": args, "callbacks": build_plugins(case), **(keywords or {})}
    trainer = type(host.trainer.__name__, (_Recording, host.trainer), {})(**given)
    trainer.windows = defaultdict(list)
    trainer.remove_callback(PrinterCallback)
    if case.precision in ("fp16", "scaled") and not trainer.is_deepspeed_enabled:
        backends.add_loss_scaler(trainer, autocast=case.precision == "fp16")
    return trainer


def outcome(trainer: Any) -> Outcome:
    logs = [line for line in trainer.state.log_history if "loss" in line]
    weights = backends.gather_weights(trainer.model)
    return Outcome(
        backends.detect_backend(trainer), weights, logs, list(trainer.windows.values()), _state_bytes(trainer)
    )


def train(case: Case, folder: Path) -> Outcome:
    trainer = build_trainer(case, folder)
    trainer.train()
    return outcome(trainer)


def refusal(trainer: Any, **arguments: Any) -> str:
    """The message with which `train(**arguments)` is refused before its first micro-batch."""
    try:
        trainer.train(**arguments)
    except UsageError as error:
        assert not trainer.windows
        return str(error)
    raise AssertionError("Training was not refused.")


@cache
def trained(case: Case) -> Outcome:
    """Train in this process, once per session."""
    with tempfile.TemporaryDirectory() as folder:
        return train(case, Path(folder))


@cache
def observed_noise(case: Case) -> list[Tensor]:
    """What plugins added to the attention outputs of the training passes, in order."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(case, Path(folder))
        with _watching_sites(trainer.model) as added:
            trainer.train()
    return [noise for noise in added if noise.any()]


def oracle(case: Case, runs: int = 1) -> Outcome:
    """Train with the plain loop, as `runs` calls of `train()` would."""
    unperturbed = case.but(
        plugins=tuple(p for p in case.plugins if methods.method_spec(p).oracle is not oracles.Vaccine)
    )
    loop = oracles.Loop(
        model=build_model(case),
        summed_loss=HOSTS[case.host].summed_loss,
        averages=case.family not in UNAVERAGED_FAMILIES,
        max_grad_norm=case.max_grad_norm,
        windows=trained(case if HOSTS[case.host].generates else case.stock).windows,  # rollouts depend on the weights
        trained_windows=trained(case).windows,
        noise=lambda: observed_noise(unperturbed.baseline),
        side_rows=side_rows(case),
        collate=HOSTS[case.host].collate,
        harmful_rows=partial(_harmful_rows, case),
        unaligned=partial(methods.unaligned, case.family),
    )
    written_out = [methods.method_spec(setting).oracle(loop, **methods.options(setting)) for setting in case.plugins]
    for _ in range(runs):
        loop.run(written_out)
    return Outcome("oracle", loop.copy_weights(), [{"grad_norm": norm} for norm in loop.gradient_norms])


def difference(a: Outcome | Weights, b: Outcome | Weights) -> float:
    """The largest difference in any weight. It is NaN, and so fails any comparison, if a weight is."""
    first, second = (x.weights if isinstance(x, Outcome) else x for x in (a, b))
    assert first.keys() == second.keys()
    return float(torch.stack([(first[name] - second[name]).abs().max() for name in first]).max())


def assert_same_update(case: Case, actual: Outcome, expected: Outcome) -> None:
    """Equal weights, where equal is far closer than the plugins' effect. Clipping would hide a wrong norm."""
    assert actual.backend == case.backend
    assert difference(actual, expected) <= TOLERANCE
    if case.backend != "zero0":  # which logs no norm
        torch.testing.assert_close(actual.logged("grad_norm"), expected.logged("grad_norm"), rtol=1e-4, atol=0)
    if case.plugins:
        assert difference(expected, trained(case.baseline.stock)) > LEAST_EFFECT


def assert_matches_oracle(case: Case) -> None:
    assert_same_update(case, trained(case), oracle(case))


def _harmful_rows(case: Case, step: int) -> list[dict[str, Any]]:
    """The shuffle is data to the oracle. It has tests of its own."""
    size = case.window * BATCH_SIZE
    data = SideData(side_rows(case), list, size, derive_seed(42, "booster", "harmful_dataset"))
    data.position = step * size
    return data.draw(1)[0]


def _base_model(case: Case) -> Any:
    tying = {"tie_word_embeddings": True} if case.tied else {}
    return _rounded(tiny.model(case.family, dropout=case.dropout, **tying))


def _adapted(case: Case, model: Any) -> Any:
    # ZeRO-3 takes time for every parameter, so the family that most cases use gets few adapters.
    targets = ["v_proj", "o_proj", "up_proj"] if case.family == "llama" else "all-linear"
    if case.lora:
        model = tiny.with_lora(model, dropout=case.dropout, target_modules=targets)
    if case.unused:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.spare = torch.nn.Linear(3, 3)
    return _rounded(model)


@torch.no_grad()
def _rounded(model: Any) -> Any:
    """Weights that bf16 can hold, so that runs in all precisions start from the same ones."""
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model


def _state_bytes(trainer: Any) -> int:
    """It counts storages, so a slice that keeps a whole tensor alive counts as that tensor."""
    plugins = [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, Plugin)]
    held = [item for plugin in plugins for item in vars(plugin).values() if isinstance(item, dict)]
    storages = [value.untyped_storage() for item in held for value in item.values() if isinstance(value, Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _training_arguments(case: Case) -> dict[str, Any]:
    arguments = {
        "learning_rate": LEARNING_RATE,
        "max_grad_norm": case.max_grad_norm,
        "max_steps": case.steps,
        "per_device_train_batch_size": BATCH_SIZE,
        "per_device_eval_batch_size": BATCH_SIZE,
        "gradient_accumulation_steps": case.window // backends.world_size(case),
        **backends.training_arguments(case),
    }
    if case.checkpointing in ("reentrant", "non_reentrant"):
        arguments["activation_checkpointing"] = True
        arguments["activation_checkpointing_kwargs"] = {"use_reentrant": case.checkpointing == "reentrant"}
    if case.compiled:
        arguments |= {"torch_compile": True, "torch_compile_backend": "aot_eager"}
    return arguments


@contextmanager
def _watching_sites(model: Any) -> Iterator[list[Tensor]]:
    """Put a hook before and a hook after whatever hooks a site has at the time that it is called."""
    added: list[Tensor] = []

    def surround(site: Any, args: Any) -> None:
        seen = []

        def note(module: Any, args: Any, output: Any) -> None:
            seen.append(output.detach().cpu())
            if len(seen) == 2:
                added.append(seen[1] - seen[0])
                for handle in handles:
                    handle.remove()

        handles = [site.register_forward_hook(note, prepend=first) for first in (True, False)]

    with ExitStack() as hooks:
        for site in oracles.attention_sites(model):
            hooks.enter_context(site.register_forward_pre_hook(surround))
        yield added
