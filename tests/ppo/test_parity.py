"""The same script gives the same statistics and weights as under `trl==0.11.4`."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from hfplugins import ppo

from .trl011 import cases

RECORDED = load_file(cases.FIXTURE / "recorded.safetensors")
with safe_open(cases.FIXTURE / "recorded.safetensors", "numpy") as file:
    ABOUT = json.loads(file.metadata()["about"])
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def in_fixture(monkeypatch):
    monkeypatch.chdir(cases.FIXTURE)


@pytest.mark.filterwarnings("ignore:The KL estimate")
@pytest.mark.parametrize("name", cases.CASES)
def test_statistics_and_weights_match(name):
    case = cases.CASES[name]
    stats, model = cases.run(ppo, case)

    recorded = RECORDED[f"{name}.weights"]
    np.testing.assert_allclose(cases.weights(model), recorded, atol=1e-4, rtol=0)
    assert np.abs(recorded - cases.weights(cases.load(ppo, case.model))).max() > 5e-4
    assert set(ABOUT["keys"]) <= stats[0].keys()
    for key, column in zip(ABOUT["numbers"], RECORDED[f"{name}.numbers"].T, strict=True):
        np.testing.assert_allclose([each[key] for each in stats], column, err_msg=key, **TOLERANCE)

    last = stats[-1]
    for key in ("objective/kl_dist", "tokens/queries_dist", "tokens/responses_dist"):
        np.testing.assert_allclose(last[key], RECORDED[f"{name}.{key}"], err_msg=key, **TOLERANCE)
    # Outside the trained tokens the old arrays hold values that nothing uses.
    trained = last["ppo/policy/advantages"] != 0
    scored = last["objective/logprobs"] != 0
    assert scored.sum() == sum(len(r) - (case.model == "t5") for r in cases.samples(case, case.steps - 1)[1])
    for places, keys in (
        (trained, ["ppo/policy/advantages", "ppo/policy/ratio"]),
        (scored, ["objective/logprobs", "objective/ref_logprobs"]),
    ):
        for key in keys:
            np.testing.assert_allclose(last[key][places], RECORDED[f"{name}.{key}"][places], err_msg=key, **TOLERANCE)


def test_the_cases_reach_what_they_are_named_for():
    def number(name, key):
        return RECORDED[f"{name}.numbers"][:, ABOUT["numbers"].index(key)]

    assert number("tight_clips", "ppo/policy/clipfrac").min() > 0 < number("tight_clips", "ppo/val/clipfrac").min()
    assert len(RECORDED["early_stop.ppo/policy/ratio"]) < 2 * len(RECORDED["default.ppo/policy/ratio"])
    assert len(set(number("default", "objective/kl_coef"))) == 3
    assert len(set(number("mse", "objective/kl_coef"))) == 1


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "lora"])
def test_a_model_that_trl_saved_opens_with_its_value_head(name):
    np.testing.assert_allclose(cases.outputs(cases.load(ppo, name), name), RECORDED[f"{name}.outputs"], atol=1e-5)
