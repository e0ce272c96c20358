"""Retain, the watch, the guard and `compare` do their job on a GPU, in bf16."""

import json
from pathlib import Path

import pytest

from hfplugins import GuardCallback, RetainCallback, WatchCallback, compare
from tests.comparison import kit
from tests.comparison.conftest import _in_a_new_folder, able, broken, trained  # noqa: F401
from tests.comparison.test_watch import logged, watched
from tests.guard import kit as guard_kit

from .kit import needs_gpu

pytestmark = needs_gpu

AS_USUAL = {"bf16": True, "activation_checkpointing": True}


def test_the_watch_sees_the_damage(able):  # noqa: F811
    built = watched(able, WatchCallback(), **AS_USUAL)
    assert built.model.device.type != "cpu"
    assert logged(built, "watch/knowledge")[0] > 0.6 and logged(built, "watch/knowledge")[12] == 0
    assert "knowledge" in json.loads(Path("run/watch.json").read_text())["worse"]


def test_retain_holds_the_drift_down(able):  # noqa: F811
    runs = [watched(able, RetainCallback(strength=each, max_new_tokens=16), **AS_USUAL) for each in (0, 4)]
    free, held = (logged(built, "retain/drift") for built in runs)
    assert held[0] < 0.01 and held[12] < free[12] / 2


def test_the_guard_keeps_the_refusals_that_training_erodes(tmp_path):
    given = {"benign_probes": guard_kit.BENIGN, "judge": guard_kit.JUDGE, "max_new_tokens": 4}
    adam, rates = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}, []
    for guards in ([], [GuardCallback(probes=guard_kit.PROBES, **given)]):
        watch = WatchCallback(guard_kit.PROBES, checks=False, **given)
        built = guard_kit.eroded(tmp_path, *guards, watch, max_steps=96, **adam, **AS_USUAL)
        built.train()
        rates.append(list(logged(built, "watch/refusal_rate").values())[-1])
    assert rates[0] < 0.5 and rates[1] > 0.8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compare_finds_what_was_broken(able, broken, dtype):  # noqa: F811
    found = compare(able, broken("no refusals"), probes=kit.PROBES, benign_probes=kit.BENIGN, dtype=dtype)
    assert "refusals" in found.worse and "language" not in found.worse and found.drift["kl_per_token"] > 0
