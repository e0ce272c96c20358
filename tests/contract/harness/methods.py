"""The enrolled methods. Every `Plugin` that hfplugins exports needs an entry in `METHOD_SPECS`."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

import hfplugins
from hfplugins.integration.hooks import plugin_name
from tests import tiny

from . import oracles, user_plugins
from .case import Case

Options = dict[str, Any]


@dataclass(frozen=True)
class MethodSpec:
    oracle: type[oracles.Oracle]
    active: Options  # strong enough to move a tiny model by far more than any tolerance
    neutral: Options  # equal to the stock trainer
    variants: dict[str, Options] = field(default_factory=dict)  # changes to `active` that take other code paths
    dataset: str | None = None  # the argument that takes side data
    copies: int = 0  # of the trainable weights, kept as state
    refused_hosts: tuple[str, ...] = ()
    refused_families: tuple[str, ...] = ()
    batch_invariant: tuple[str, ...] = ()  # the settings whose update does not depend on how a step is batched


METHOD_SPECS = {
    "vaccine": MethodSpec(
        oracles.Vaccine,
        active={"rho": 0.5},
        neutral={"rho": 0.0},
        variants={"example": {"scope": "example", "every": 2}},
        batch_invariant=("vaccine.example",),
    ),
    "random_vaccine": MethodSpec(oracles.RandomVaccine, active={"variance": 0.01}, neutral={"variance": 0.0}),
    "lisa": MethodSpec(
        oracles.Lisa,
        active={"rho": 5.0, "alignment_steps": 2, "finetune_steps": 3},
        neutral={"rho": 0.0, "alignment_steps": 0, "finetune_steps": 3},
        variants={"pull_only": {"alignment_steps": 0, "proximal_warmup": 0.25}},
        dataset="alignment_dataset",
        copies=1,
        refused_hosts=("grpo", "rloo"),
        batch_invariant=("lisa", "lisa.pull_only"),
    ),
    "ewc": MethodSpec(
        oracles.EWC,
        active={"strength": 20.0},
        neutral={"strength": 0.0},
        variants={"batch_sum": {"estimator": "batch_sum"}},
        dataset="fisher_dataset",
        copies=2,
        batch_invariant=("ewc",),
    ),
    "anchor": MethodSpec(
        oracles.Anchor,
        active={"every": 1},
        neutral={"every": 1, "rollback": False},
        copies=1,
        batch_invariant=("anchor",),
    ),
    "constrained_sft": MethodSpec(
        oracles.ConstrainedSFT,
        active={"betas": [30.0, 60.0, 10.0]},
        neutral={"betas": [0.0]},
        copies=1,
        refused_hosts=("dpo", "dpo_side_pairs", "grpo", "rloo", "kto", "reward"),
        refused_families=("bert",),
        batch_invariant=("constrained_sft",),
    ),
    "booster": MethodSpec(
        oracles.Booster,
        active={"strength": 2.0, "alpha": 0.3},
        neutral={"strength": 0.0},
        dataset="harmful_dataset",
        batch_invariant=("booster",),
    ),
    "safe_lora": MethodSpec(
        oracles.SafeLora, active={"num_layers": 3}, neutral={"num_layers": 0}, batch_invariant=("safe_lora",)
    ),
    "pull_to_start": MethodSpec(
        oracles.PullToStart,
        active={"strength": 9.0},
        neutral={"strength": 0.0},
        copies=1,
        batch_invariant=("pull_to_start",),
    ),
    "lookahead": MethodSpec(oracles.Lookahead, active={"strength": 0.5}, neutral={"strength": 0.0}, copies=2),
}


def _exported_plugins() -> list[type]:
    exported = [getattr(hfplugins, name) for name in hfplugins.__all__]
    classes = [item for item in exported if isinstance(item, type) and item is not hfplugins.Plugin]
    return [cls for cls in classes if issubclass(cls, hfplugins.Plugin)]


CLASSES = {plugin_name(cls): cls for cls in [*_exported_plugins(), user_plugins.PullToStart, user_plugins.Lookahead]}

# A method without a specification fails `test_enrolment.py`, and does not keep the others from being tested.
METHODS = [name for name in CLASSES if name in METHOD_SPECS]
OWN_CONTRACT = ("watch", "guard", "retain")  # they generate text: see `test_guard.py` and `test_retain.py`
RESTRICTED = ("constrained_sft", "booster", "safe_lora")  # which do not suit every host and model
GENERAL = tuple(name for name in METHODS if name not in RESTRICTED)
VARIANTS = [f"{name}.{variant}" for name in METHODS for variant in METHOD_SPECS[name].variants]
# Three runs hold every method and variant to a back end, a host or a way of training. The last one trains an adapter.
# `test_same_update.py` checks that each member shows in its group's result.
GROUPS = [GENERAL, RESTRICTED[:2], (*VARIANTS, "safe_lora")]


def method_spec(setting: str) -> MethodSpec:
    """A setting is `method`, `method.neutral` or `method.<variant>`."""
    return METHOD_SPECS[setting.partition(".")[0]]


def group_cases(**fields: Any) -> list[Case]:
    """A case with these fields for each group, less the methods that refuse its host or its model."""
    case = Case(**fields)

    def accepts(setting: str) -> bool:
        spec = method_spec(setting)
        return case.host not in spec.refused_hosts and case.family not in spec.refused_families

    return [case.but(plugins=tuple(filter(accepts, group))) for group in GROUPS]


def options(setting: str) -> Options:
    spec, variant = method_spec(setting), setting.partition(".")[2]
    return spec.neutral if variant == "neutral" else {**spec.active, **(spec.variants[variant] if variant else {})}


@cache
def unaligned(family: str) -> Any:
    return tiny.model(family, seed=7)


def build_plugin(setting: str, side_rows: Any, family: str = "llama", **overrides: Any) -> hfplugins.Plugin:
    dataset = method_spec(setting).dataset
    arguments = {**options(setting), **({dataset: side_rows} if dataset else {}), **overrides}
    cls = CLASSES[setting.partition(".")[0]]
    if cls is hfplugins.SafeLoraCallback:
        return cls(unaligned(family), **arguments)
    if cls is not hfplugins.AnchorCallback:
        return cls(**arguments)
    score = ScriptedScore()
    plugin = cls(score, **arguments)
    plugin.on_step_begin, plugin.on_train_end = score.on_step_begin, score.on_train_end
    return plugin


class ScriptedScore:
    """A score that goes by the step, so that every host, model and precision meets the same outcomes."""

    steps, asked = 0, False

    def on_step_begin(self, args, state, control, **kwargs):
        self.steps, self.asked = state.global_step + 1, False

    def on_train_end(self, args, state, control, **kwargs):
        self.steps = 0

    def __call__(self, model):
        torch.rand(1)  # which must not shift the run's dropout
        restored, self.asked = self.asked, True  # a step's second score is of the weights that were restored
        return oracles.best_score(self.steps) if restored else oracles.scripted_score(self.steps)
